// Sentinels and a poison value among indices are compared, copied and followed like any link.
// expect: compressed
#define FIELDS struct node *other;
#include "case.h"

static struct node global = {.value = 77};
#define POISON ((struct node *)-8)

static NOINLINE unsigned long classify(const struct node *local)
{
    unsigned long hash = 0;
    EACH(node) {
        const struct node *other = node->other;
        hash = mix(hash, (long)other < 0);
        hash = mix(hash, (other == local) + 2 * (other == node->next));
        if (other && other != POISON)
            hash = mix(hash, (node->value & 1 ? other : node)->value);
    }
    return hash;
}

static NOINLINE void shift(void)
{
    EACH(node)
        if (node->next)
            node->other = node->next->other;
}

static void point_back(struct node *node, long i)
{
    node->other = i % 3 ? nodes[0] : node;
}

int main(void)
{
    struct node local = {.value = 77};
    build(point_back);
    struct node *rare[] = {&local, &global, POISON, NULL};
    for (int i = 0; i < 40; i++)
        nodes[i * 400 + 9]->other = rare[i % 4];
    for (int round = 0; round < 4; round++) {
        printf("%lx\n", classify(&local));
        shift();
    }
}
