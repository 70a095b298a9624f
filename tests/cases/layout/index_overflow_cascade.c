// Two pools point into the list, which then passes 2^16 objects: the fields of both must widen.
// options: --index-bits 16
// expect: widened
// pools: 2
// max-faults: 100
#include "case.h"

struct edge {
    struct edge *next;
    struct node *to;
    long unused[2];
};

static unsigned long follow(const struct edge *edge)
{
    unsigned long hash = 0;
    for (; edge; edge = edge->next)
        hash = mix(hash, edge->to->value + (edge->to->next ? edge->to->next->value : -1));
    return hash;
}

int main(void)
{
    build(NULL);
    struct edge *edges = NULL;
    for (long i = 0; i < 30000; i++) {
        struct edge *edge = calloc(1, sizeof *edge);
        edge->next = edges;
        edge->to = nodes[i * 7 % COUNT];
        edges = edge;
    }
    witness(edges, "edges before the overflow");
    printf("%lx\n", follow(edges));

    struct node *last = nodes[COUNT - 1];
    struct edge *edge = edges;
    for (long i = COUNT; i < 140000; i++) {
        last = last->next = new_node(i % 97);
        if (i % 5 == 0) {
            edge->to = last;
            edge = edge->next;
        }
    }
    printf("%lx\n", follow(edges));
    report("after the overflow");
}
