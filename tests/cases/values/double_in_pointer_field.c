// expect: compressed
#define FIELDS union { struct node *link; double real; long small; };
#include "case.h"

static void prepare(struct node *node, long i)
{
    node->link = nodes[i / 2];
}

int main(void)
{
    build(prepare);
    /* Small integers and denormals look like indices. */
    for (int i = 1; i < COUNT; i += 4)
        nodes[i]->small = i;
    for (int i = 2; i < COUNT; i += 4)
        nodes[i]->real = i % 3 ? i / 7.0 : -0.0;
    BARRIER();
    unsigned long hash = 0;
    double total = 0;
    for (int i = 0; i < COUNT; i++) {
        hash = mix(hash, i % 4 == 1 || i % 4 == 2 ? nodes[i]->small : nodes[i]->link->value);
        total += i % 4 == 2 ? nodes[i]->real : 0;
    }
    printf("%lx %a\n", hash, total);
}
