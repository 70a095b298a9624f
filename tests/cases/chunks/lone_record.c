// One object whose counters all grow gets a wide chunk, and the others keep their records.
// expect: compressed
#define COUNT 100000
#define FIELDS long counters[24];
#include "case.h"

int main(void)
{
    build(NULL);
    volatile struct node *hot = nodes[COUNT - 1];
    for (int round = 0; round < 62; round += 3)
        for (int i = 0; i < 24; i++)
            hot->counters[i] += 1L << round;
    long before = anonymous_kib(), total = 0;
    EACH(node)
        total += node->counters[0] ^ node->counters[23] >> 1;
    witness(nodes[COUNT / 2], "after a walk");
    witness_that(anonymous_kib() - before < 3000, "in about as much memory");
    printf("%lx\n", total);
    report("end");
}
