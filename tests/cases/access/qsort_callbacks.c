// The comparison reads nodes from inside libc's frames, and qsort also sorts an array inside a node.
// expect: compressed
#define FIELDS int keys[6];
#include "case.h"

static void prepare(struct node *node, long i)
{
    for (int key = 0; key < 6; key++)
        node->keys[key] = key ? mix(i, key) * 31 % (10 << 2 * key) : i;
}

static int by_value(const void *a, const void *b)
{
    const struct node *left = *(struct node *const *)a, *right = *(struct node *const *)b;
    return left->value != right->value ? left->value - right->value : right->keys[0] - left->keys[0];
}

static int by_key(const void *a, const void *b)
{
    return *(const int *)b - *(const int *)a;
}

int main(void)
{
    build(prepare);
    qsort(nodes, COUNT, sizeof *nodes, by_value);
    unsigned long hash = 0;
    for (int i = 0; i < COUNT; i++) {
        qsort(nodes[i]->keys, 6, sizeof(int), by_key);
        hash = mix_bytes(hash, nodes[i]->keys, sizeof nodes[i]->keys);
    }
    printf("%lx\n", hash);
}
