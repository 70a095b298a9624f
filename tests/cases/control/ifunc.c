// expect: compressed
// max-faults: 100
#include "case.h"

static long add_one(struct node *node)
{
    return node->value += 1;
}

static long add_next(struct node *node)
{
    return node->value += node->next ? node->next->value : 0;
}

static __attribute__((used)) long (*choose(void))(struct node *)
{
    __builtin_cpu_init();
    return __builtin_cpu_supports("sse2") ? add_next : add_one;
}

long update(struct node *) __attribute__((ifunc("choose")));

int main(void)
{
    build(NULL);
    long total = 0;
    EACH(node)
        total += update(node) + OPAQUE(&update)(node);
    printf("%ld\n", total);
    report("end");
}
