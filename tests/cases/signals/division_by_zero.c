// The divisor is a field, so the instruction that traps is an emitted one.
// expect: no-stats
// signal: SIGFPE
#include "case.h"

int main(void)
{
    build(NULL);
    report("before");
    long total = 0;
    for (struct node *node = nodes[5001]; node; node = node->next)
        total += OPAQUE(1000L) / node->value;
    printf("survived with %ld\n", total);
}
