// Links that lead close by take one byte, however they are reached. The few that do not are kept aside, whatever they hold.
// fields: 0:hop:1 16:hop:1 24:hop:1 32:hop:1
// max-faults: 250
#define FIELDS struct node *around[2], *self;
#include "case.h"

static struct node outside;

static long number_of(struct node *node)
{
    return !node ? -1 : node == &outside ? -2 : (unsigned long)node < 4096 ? -(long)node : node->value;
}

static void prepare(struct node *node, long i)
{
    node->value = i;
    node->self = i % 3 ? node : NULL;
    node->around[0] = i ? nodes[i - 1 - i % 100 * (i > 100)] : NULL;
    if (i)
        nodes[i - 1]->around[1] = node;
}

static NOINLINE struct node **place_in(struct node *node, long which)
{
    return OPAQUE(which % 3 == 2 ? &node->self : &node->around[which % 3]);
}

static NOINLINE void swap_sides(struct node *node)
{
    struct node *first = node->around[0];
    node->around[0] = node->around[1];
    node->around[1] = first;
}

static void show(const char *moment)
{
    unsigned long hash = 0;
    EACH(node) {
        hash = mix(mix(hash, number_of(node->around[node->value % 2])), number_of(*place_in(node, node->value)));
        hash = mix(hash, (node->self == node) + 2 * !node->around[0] + 4 * (node->around[1] > node));
    }
    printf("%s: %lx\n", moment, hash);
}

int main(void)
{
    build(prepare);
    show("near");
    /* Both sides of each limit, and values that are no object of the pool. */
    for (long i = 0; i < 8; i++) {
        nodes[5000 + i]->around[0] = nodes[5000 + i - 123 - i];
        *place_in(nodes[6000 + i], 1) = nodes[6000 + i + 123 + i];
    }
    nodes[0]->around[0] = nodes[COUNT - 1];
    nodes[7000]->self = &outside;
    nodes[7001]->self = OPAQUE((struct node *)1);
    show("far");
    nodes[7001]->self = (struct node *)((char *)OPAQUE(nodes[7001])->self + 8);
    nodes[7000]->self = nodes[7000];
    for (int round = 0; round < 3; round++)
        EACH(node)
            swap_sides(node);
    show("swapped");
    /* A copy has the same links, from another place. */
    memcpy(nodes[9000]->around, nodes[9100]->around, OPAQUE(3 * sizeof(struct node *)));
    memcpy(nodes[9001]->around, nodes[0]->around, OPAQUE(3 * sizeof(struct node *)));
    show("copied");
    report("end");
}
