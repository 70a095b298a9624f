// One hot loop meets nodes of two compressed pools with different layouts, the stack and a global.
// expect: compressed
// pools: 2
// max-faults: 100
#include "case.h"

static struct node global = {.value = 5};

static NOINLINE long bump(struct node *node)
{
    long total = 0;
    for (; node; node = node->next)
        total += ++node->value;
    return total;
}

int main(void)
{
    build(NULL);
    struct node *others = NULL, local = {.value = 7};
    for (long i = 0; i < COUNT; i++) {
        struct node *node = calloc(1, sizeof *node);
        node->value = i << 33;
        node->next = others;
        others = node;
    }
    for (int round = 0; round < 5; round++)
        printf("%ld\n", bump(nodes[0]) + bump(others) + bump(OPAQUE(&local)) + bump(OPAQUE(&global)));
    nodes[COUNT - 1]->next = &local;
    local.next = others;
    for (int round = 0; round < 5; round++)
        printf("%ld\n", bump(nodes[0]));
    report("end");
}
