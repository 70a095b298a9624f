// Generated code that only passes nodes on, as libffi's closures do, costs no pool.
// expect: compressed
// if-scanned: generated-code
#include "case.h"

static long value_of(struct node *node)
{
    return node->value;
}

int main(void)
{
    unsigned char *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    long (*function)(struct node *) = value_of, total = 0;
    memcpy(code, "\x48\xb8........\xff\xe0", 12); /* mov rax, function; jmp rax */
    memcpy(code + 2, &function, 8);
    CHECK(mprotect(code, 4096, PROT_READ | PROT_EXEC) == 0);
    for (long i = 0; i < COUNT; i++)
        nodes[i] = new_node(i % 100);
    CHECK(mprotect(code, 4096, PROT_READ | PROT_WRITE | PROT_EXEC) == 0);
    for (long i = 0; i < COUNT; i++)
        total += ((long (*)(struct node *))code)(nodes[i]);
    printf("%ld\n", total);
}
