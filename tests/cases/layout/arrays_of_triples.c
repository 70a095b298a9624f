// A record ends in an array of triples. They are picked by a digit just after their neighbour has been written, and
// walked by a recursive function, whose inlined copies must not each be learnt an element at a time.
// expect: compressed
// fields: 0:narrow:4 8:index:3 16:index:3 96:index:3
// max-faults: 20
#include "witness.h"

enum { WAYS = 12 };

struct node {
    long visits;
    struct node *child[WAYS];
};

static NOINLINE struct node *new_node(void)
{
    struct node *node = calloc(1, sizeof *node);
    CHECK(node);
    node->visits = 1L << 30;
    return OPAQUE(node);
}

static NOINLINE struct node *insert(struct node *node, unsigned digits)
{
    for (;; digits /= WAYS) {
        node->visits++;
        if (!node->child[digits % WAYS])
            return node->child[digits % WAYS] = new_node();
        node = node->child[digits % WAYS];
    }
}

unsigned long digest(const struct node *node)
{
    unsigned long hash = node->visits;
    for (int way = 0; way < WAYS; way++)
        if (node->child[way])
            hash = hash * 31 + digest(node->child[way]);
    return hash;
}

int main(void)
{
    struct node *root = new_node(), *last = root;
    for (unsigned i = 0; i < 30000; i++)
        last = insert(root, i * 2654435761u);
    witness(last, "after the inserts");
    printf("%lx\n", digest(root));
    return 0;
}
