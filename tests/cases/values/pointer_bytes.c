// Pointers are read a byte at a time, and written so too, through values that are no pointer at all.
// expect: compressed
#define FIELDS struct node *link;
#include "case.h"

static void prepare(struct node *node, long i)
{
    node->link = nodes[i / 2];
}

int main(void)
{
    build(prepare);
    for (int i = 0; i + 1 < COUNT; i++) {
        struct node *next;
        copy_bytes(&next, &nodes[i]->next, 8);
        CHECK(next == nodes[i + 1]);
        CHECK(((volatile uint32_t *)nodes[i])[1] == (uintptr_t)next >> 32);
        CHECK(((volatile uint16_t *)nodes[i])[1] == (uint16_t)((uintptr_t)next >> 16));
    }
    for (int i = 0; i < COUNT; i += 3)
        copy_bytes(&nodes[i]->link, &nodes[COUNT - 1 - i], 8);
    unsigned long hash = 0;
    EACH(node)
        hash = mix(hash, node->link->value);
    printf("%lx\n", hash);
}
