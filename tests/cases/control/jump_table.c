// expect: compressed
// max-faults: 100
// emits: *2]
#include "case.h"

int main(void)
{
    build(NULL);
    unsigned long hash = 0;
    for (int round = 0; round < 5; round++)
        for (struct node *node = nodes[0]; node->next; node = node->next)
            switch (node->value % 11) {
            case 0: hash += node->next->value; break;
            case 1: hash ^= node->value << 7; /* fall through */
            case 2: node->value += 3; break;
            case 3: hash *= 31; break;
            case 4: node->next->value ^= 1; break;
            case 5: hash -= node->unused[3]; /* fall through */
            case 6: hash = mix(hash, node->value); break;
            case 8: node->value = hash % 100; break;
            case 9: hash >>= 1; break;
            default: hash++;
            }
    printf("%lx\n", hash);
    report("end");
}
