// One exception is too many if it is followed all the time.
// expect: widened
// fields: 0:index:3
#include "case.h"

int main(void)
{
    build(NULL);
    nodes[0]->next = nodes[COUNT / 2];
    long sum = 0;
    for (long i = 0; i < 1000000; i++)
        sum += OPAQUE(nodes[0])->next->value + i;
    printf("%ld\n", sum);
    report("end");
}
