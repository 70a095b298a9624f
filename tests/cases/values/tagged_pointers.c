// expect: compressed
#define FIELDS uintptr_t link;
#include "case.h"

static void prepare(struct node *node, long i)
{
    node->link = (uintptr_t)nodes[i / 3];
}

int main(void)
{
    build(prepare);
    const uintptr_t tags[] = {0, 1, 6, 1UL << 63, 0x7ffUL << 48};
    for (int round = 0; round < 5; round++) {
        for (int i = round; i < COUNT; i += 11)
            nodes[i]->link |= tags[round];
        unsigned long hash = 0;
        EACH(node) {
            uintptr_t address = node->link & 0xfffffffffff8;
            hash = mix(mix(hash, node->link ^ address), ((struct node *)address)->value);
        }
        printf("%lx\n", hash);
    }
}
