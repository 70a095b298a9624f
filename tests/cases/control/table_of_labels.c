// An interpreter's table of labels is among the relocated constants. Its jumps keep the index of the next node.
// expect: compressed
// max-faults: 100
// emits: *2]
#include "case.h"

static NOINLINE unsigned long run(const struct node *at)
{
    static void *const labels[] = {&&add, &&multiply, &&flip, &&shift};
    unsigned long total = 0;
#define NEXT if (!(at = at->next)) return total; goto *labels[at->value % 4]
add:
    total += at->value;
    NEXT;
multiply:
    total *= at->value | 1;
    NEXT;
flip:
    total ^= at->value << 9;
    NEXT;
shift:
    total -= total >> at->value % 8;
    NEXT;
}

int main(void)
{
    build(NULL);
    for (int round = 0; round < 10; round++)
        printf("%lx\n", run(nodes[round]));
    report("end");
}
