/* Keeps the SIZE nodes of a search tree in one array, searches the tree, and sweeps the array. */
#include "sample.h"

struct node {
    struct node *left, *right, *parent;
    int key;
    long visits;
};

static struct node *insert(struct node *root, struct node *node)
{
    struct node **link = &root;
    while (*link) {
        node->parent = *link;
        link = node->key < (*link)->key ? &(*link)->left : &(*link)->right;
    }
    *link = node;
    return root;
}

static struct node *find(struct node *node, int key)
{
    while (node && node->key != key)
        node = key < node->key ? node->left : node->right;
    return node;
}

int main(int argc, char **argv)
{
    int size = size_argument(argc, argv, 2000000);
    struct node *nodes = xmalloc((size_t)size * sizeof *nodes), *root = NULL;
    uint64_t seed = 16;
    for (int i = 0; i < size; i++) {
        nodes[i] = (struct node){.key = (int)(next_random(&seed) >> 1)};
        root = insert(root, &nodes[i]);
    }

    seed = 16;
    for (int i = 0; i < size / 2; i++) {
        struct node *found = find(root, (int)(next_random(&seed) >> 1) + (i % 4 == 0));
        if (found)
            found->visits++;
    }

    for (int round = 0; round < 4; round++) {
        uint64_t leaves = 0, visits = 0;
        for (struct node *node = nodes; node < nodes + size; node++) {
            leaves += !node->left && !node->right;
            if (node->parent && node->key % 4 == round)
                visits += node->parent->visits;
        }
        printf("%" PRIu64 " leaves, %" PRIu64 " visits to parents\n", leaves, visits);
    }
    free(nodes);
    return 0;
}
