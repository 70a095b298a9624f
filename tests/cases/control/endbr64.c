// A function whose first access follows `endbr64` keeps that instruction, and its address.
// flags: -fcf-protection=full
// expect: compressed
// max-faults: 100
#include "case.h"

static NOINLINE long value_of(struct node *node)
{
    return node->value;
}

int main(void)
{
    build(NULL);
    long (*function)(struct node *) = OPAQUE(&value_of), total = 0;
    EACH(node)
        total += function(node);
    CHECK(*(volatile uint32_t *)function == 0xfa1e0ff3);
    printf("%ld\n", total);
}
