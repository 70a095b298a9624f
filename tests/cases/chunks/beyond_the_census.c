// A large pool's census is of a sample, so its conversion meets values that the layout has no room for.
// options: --threshold 24M
// expect: widened
#define COUNT 400000
#define FIELDS long rare; void *link;
#include "case.h"

static void prepare(struct node *node, long i)
{
    if (i % 40009 == 100)
        node->rare = 1L << i / 10000, node->link = i % 2 ? (void *)nodes[i / 2] : &nodes[i];
}

int main(void)
{
    build(prepare);
    long total = 0;
    for (long i = 0; i < COUNT; i++)
        total += nodes[i]->rare + (nodes[i]->link == nodes[i / 2]) + 3 * (nodes[i]->link == &nodes[i]);
    printf("%lx\n", total);
    report("end");
}
