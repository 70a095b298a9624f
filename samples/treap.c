/* A treap of SIZE keys with parent links, which rotates on the way up and is walked without a stack. */
#include "sample.h"

struct node {
    struct node *parent, *child[2];
    long key;
    unsigned priority;
};

static struct node *root;

static struct node **link_to(const struct node *node)
{
    return node->parent ? &node->parent->child[node->parent->child[1] == node] : &root;
}

static void rotate_up(struct node *node)
{
    struct node *parent = node->parent;
    int side = parent->child[1] == node;
    struct node *inner = node->child[!side];
    *link_to(parent) = node;
    node->parent = parent->parent;
    parent->child[side] = inner;
    if (inner)
        inner->parent = parent;
    node->child[!side] = parent;
    parent->parent = node;
}

static void insert(long key, unsigned priority)
{
    struct node *parent = NULL;
    for (struct node *node = root; node; node = node->child[key > node->key])
        parent = node;
    struct node *node = xmalloc(sizeof *node);
    *node = (struct node){.parent = parent, .key = key, .priority = priority};
    *(parent ? &parent->child[key > parent->key] : &root) = node;
    while (node->parent && node->parent->priority < priority)
        rotate_up(node);
}

static const struct node *leftmost(const struct node *node)
{
    while (node->child[0])
        node = node->child[0];
    return node;
}

static const struct node *successor(const struct node *node)
{
    if (node->child[1])
        return leftmost(node->child[1]);
    while (node->parent && node->parent->child[1] == node)
        node = node->parent;
    return node->parent;
}

int main(int argc, char **argv)
{
    int count = size_argument(argc, argv, 2200000);
    uint64_t seed = 19, digest = 0;
    long range = 0;
    for (int i = 0; i < count; i++) {
        /* Keys come in bursts from one range at a time. */
        if (i % 16 == 0)
            range = next_random(&seed) >> 2;
        long key = range + next_random(&seed) % 8192;
        insert(key, next_random(&seed) >> 16);
    }
    for (const struct node *node = root ? leftmost(root) : NULL; node; node = successor(node))
        digest = digest * 31 + node->key;
    printf("digest %" PRIu64 "\n", digest);
    return 0;
}
