// gcc moves the rare branch to `main.cold`, which uses the loop's registers and jumps back into it.
// compiler: gcc
// flags: -O2 -freorder-blocks-and-partition
// expect: compressed
// max-faults: 100
#include "case.h"

static NOINLINE __attribute__((cold)) long complain(long value)
{
    return OPAQUE(value) / 2;
}

int main(void)
{
    build(NULL);
    unsigned long hash = 0;
    for (int round = 0; round < 5; round++)
        for (struct node *node = nodes[0], *previous = node; node; previous = node, node = node->next) {
            if (node->value == 90 + round) {
                node->value = complain(previous->value) + node->next->value;
                previous->next = node->next;
            }
            hash = mix(hash, node->value);
        }
    printf("%lx\n", hash);
    report("end");
}
