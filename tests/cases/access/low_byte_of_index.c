// `setcc` writes a register that holds an index. The rest of it has to be the address's only if that is read.
// expect: compressed
// max-faults: 100
#include "case.h"

static NOINLINE unsigned long rest_is_dead(struct node *node, long key)
{
    unsigned long side;
    __asm__("mov (%1), %0\n cmp %2, 8(%0)\n setg %b0\n test %b0, %b0\n movzbl %b0, %k0\n add 8(%1), %0"
            : "=&q"(side) : "r"(node), "r"(key) : "cc", "memory");
    return side;
}

static NOINLINE unsigned long rest_is_live(struct node *node, long key)
{
    unsigned long mixed;
    __asm__("mov (%1), %0\n cmp %2, 8(%0)\n setg %b0\n xor $2, %b0\n add 8(%1), %0\n sub 8(%1), %0"
            : "=&q"(mixed) : "r"(node), "r"(key) : "cc", "memory");
    return mixed - ((uintptr_t)node->next & ~0xffUL);
}

int main(void)
{
    build(NULL);
    unsigned long hash = 0;
    for (int round = 0; round < 10; round++)
        for (long i = 0; i + 1 < COUNT; i++)
            hash = mix(mix(hash, rest_is_dead(nodes[i], 10 * round)), rest_is_live(nodes[i], 50));
    printf("%lx\n", hash);
    report("end");
}
