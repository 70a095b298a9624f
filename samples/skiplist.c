/* Inserts SIZE keys in a skip list whose nodes are as tall as their towers, then runs range queries. */
#include "sample.h"

#define MAX_HEIGHT 16

struct node {
    int key;
    int value;
    struct node *next[];
};

static uint64_t seed = 8;

static struct node *new_node(int key, int value, int height)
{
    struct node *node = xmalloc(sizeof *node + height * sizeof(struct node *));
    node->key = key;
    node->value = value;
    for (int level = 0; level < height; level++)
        node->next[level] = NULL;
    return node;
}

static int random_height(void)
{
    int height = 1;
    for (uint32_t bits = next_random(&seed); height < MAX_HEIGHT && bits % 4 == 0; bits /= 4)
        height++;
    return height;
}

static void insert(struct node *head, int key, int value)
{
    struct node *before[MAX_HEIGHT], *node = head;
    for (int level = MAX_HEIGHT - 1; level >= 0; level--) {
        while (node->next[level] && node->next[level]->key < key)
            node = node->next[level];
        before[level] = node;
    }
    if (node->next[0] && node->next[0]->key == key) {
        node->next[0]->value = value;
        return;
    }
    int height = random_height();
    node = new_node(key, value, height);
    for (int level = 0; level < height; level++) {
        node->next[level] = before[level]->next[level];
        before[level]->next[level] = node;
    }
}

static const struct node *first_at_least(const struct node *node, int key)
{
    for (int level = MAX_HEIGHT - 1; level >= 0; level--)
        while (node->next[level] && node->next[level]->key < key)
            node = node->next[level];
    return node->next[0];
}

int main(int argc, char **argv)
{
    int size = size_argument(argc, argv, 3300000);
    struct node *head = new_node(0, 0, MAX_HEIGHT);

    /* Keys arrive roughly in order, as timestamps do. */
    int spacing = 2100000000 / size < 16 ? 1 : 16;
    for (int i = 0; i < size; i++)
        insert(head, i * spacing + next_random(&seed) % 1000000, i % 1000);

    uint64_t total = 0;
    for (int i = 0; i < size / 16; i++) {
        int from = next_random(&seed) % size * spacing;
        for (const struct node *node = first_at_least(head, from); node && node->key < from + 160; node = node->next[0])
            total += node->value;
    }
    int count = 0;
    for (const struct node *node = head->next[0]; node; node = node->next[0])
        count++;
    printf("%d keys, ranges total %" PRIu64 "\n", count, total);
    return 0;
}
