// Cases in a cold part, or that share an address, are not all in the emitter's own table.
// expect: compressed
#include "case.h"

static NOINLINE __attribute__((cold)) long rarely(long value)
{
    return OPAQUE(value) * 3;
}

int main(void)
{
    build(NULL);
    unsigned long hash = 0;
    for (int round = 0; round < 3; round++)
        EACH(node) {
            switch (node->value % 9) {
            case 0: hash += rarely(node->value); break;
            case 1: case 5: hash ^= node->value << 3; break;
            case 2: node->value += 2; break;
            case 3: hash = mix(hash, node->unused[1]); break;
            case 4: node->value = rarely(hash % 30); break;
            case 6: hash += node->next != NULL; break;
            case 7: continue;
            case 8: hash -= node->value; break;
            }
            hash = mix(hash, node->value);
        }
    printf("%lx\n", hash);
    report("end");
}
