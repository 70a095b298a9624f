// expect: compressed
#define FIELDS uintptr_t both;
#include "case.h"

static unsigned long walk(struct node *node)
{
    unsigned long hash = 0;
    for (struct node *previous = NULL, *next; node; previous = node, node = next) {
        hash = mix(hash, node->value++);
        next = (struct node *)(node->both ^ (uintptr_t)previous);
    }
    return hash;
}

int main(void)
{
    build(NULL);
    for (int i = 1; i < COUNT; i++) {
        nodes[i]->both = (uintptr_t)nodes[i - 1];
        nodes[i - 1]->both ^= (uintptr_t)nodes[i];
    }
    printf("%lx\n", walk(nodes[0]));
    printf("%lx\n", walk(nodes[COUNT - 1]));
}
