/* Counts SIZE keys in a red-black tree with parent pointers, then searches it and walks it in order. */
#include "sample.h"

enum colour { RED, BLACK };

struct node {
    struct node *left, *right, *parent;
    enum colour colour;
    int key;
    long count;
};

static struct node *root;

static void replace_child(struct node *old, struct node *young)
{
    young->parent = old->parent;
    if (!old->parent)
        root = young;
    else if (old == old->parent->left)
        old->parent->left = young;
    else
        old->parent->right = young;
    old->parent = young;
}

static void rotate_left(struct node *node)
{
    struct node *child = node->right;
    node->right = child->left;
    if (child->left)
        child->left->parent = node;
    replace_child(node, child);
    child->left = node;
}

static void rotate_right(struct node *node)
{
    struct node *child = node->left;
    node->left = child->right;
    if (child->right)
        child->right->parent = node;
    replace_child(node, child);
    child->right = node;
}

static void rebalance(struct node *node)
{
    while (node->parent && node->parent->colour == RED) {
        struct node *parent = node->parent, *grandparent = parent->parent;
        struct node *uncle = parent == grandparent->left ? grandparent->right : grandparent->left;
        if (uncle && uncle->colour == RED) {
            parent->colour = uncle->colour = BLACK;
            grandparent->colour = RED;
            node = grandparent;
            continue;
        }
        if (parent == grandparent->left) {
            if (node == parent->right) {
                rotate_left(parent);
                parent = node;
            }
            rotate_right(grandparent);
        } else {
            if (node == parent->left) {
                rotate_right(parent);
                parent = node;
            }
            rotate_left(grandparent);
        }
        parent->colour = BLACK;
        grandparent->colour = RED;
        break;
    }
    root->colour = BLACK;
}

static void insert(int key)
{
    struct node *parent = NULL, *node = root;
    while (node) {
        if (key == node->key) {
            node->count++;
            return;
        }
        parent = node;
        node = key < node->key ? node->left : node->right;
    }
    node = xmalloc(sizeof *node);
    *node = (struct node){.parent = parent, .colour = RED, .key = key, .count = 1};
    if (!parent)
        root = node;
    else if (key < parent->key)
        parent->left = node;
    else
        parent->right = node;
    rebalance(node);
}

static struct node *find(int key)
{
    struct node *node = root;
    while (node && node->key != key)
        node = key < node->key ? node->left : node->right;
    return node;
}

static struct node *leftmost(struct node *node)
{
    while (node->left)
        node = node->left;
    return node;
}

static struct node *successor(struct node *node)
{
    if (node->right)
        return leftmost(node->right);
    while (node->parent && node == node->parent->right)
        node = node->parent;
    return node->parent;
}

int main(int argc, char **argv)
{
    int size = size_argument(argc, argv, 2300000);
    uint64_t seed = 3;
    for (int i = 0; i < size; i++)
        insert(next_random(&seed) >> 4);

    int found = 0;
    seed = 3;
    for (int i = 0; i < size / 4; i++)
        found += find((next_random(&seed) >> 4) + i % 2) != NULL;

    uint64_t checksum = 0;
    int distinct = 0;
    for (struct node *node = leftmost(root); node; node = successor(node)) {
        checksum = checksum * 31 + (uint64_t)node->key * node->count;
        distinct++;
    }
    printf("%d distinct keys, %d found, checksum %" PRIu64 "\n", distinct, found, checksum);
    return 0;
}
