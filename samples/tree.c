/* Builds a balanced binary tree of SIZE nodes and walks it recursively. */
#include "sample.h"

struct tree {
    struct tree *left, *right;
    int value;
};

static uint64_t seed = 1;

static struct tree *build(int count)
{
    if (count == 0)
        return NULL;
    struct tree *node = xmalloc(sizeof *node);
    node->value = next_random(&seed) % 1000000;
    node->left = build(count / 2);
    node->right = build(count - 1 - count / 2);
    return node;
}

static uint64_t sum(const struct tree *node)
{
    if (!node)
        return 0;
    return node->value + sum(node->left) + sum(node->right);
}

static int count_above(const struct tree *node, int limit)
{
    if (!node)
        return 0;
    return (node->value > limit) + count_above(node->left, limit) + count_above(node->right, limit);
}

static void mirror(struct tree *node)
{
    if (!node)
        return;
    struct tree *left = node->left;
    node->left = node->right;
    node->right = left;
    mirror(node->left);
    mirror(node->right);
}

static void destroy(struct tree *node)
{
    if (!node)
        return;
    destroy(node->left);
    destroy(node->right);
    free(node);
}

int main(int argc, char **argv)
{
    struct tree *root = build(size_argument(argc, argv, 4000000));
    for (int round = 0; round < 10; round++) {
        printf("left sum %" PRIu64 ", right sum %" PRIu64 ", %d above the limit\n", sum(root->left),
               sum(root->right), count_above(root, round * 100000));
        mirror(root);
    }
    destroy(root);
    return 0;
}
