// Freed nodes go back to the kernel though nothing grows afterwards, also from another thread.
// expect: compressed
#define COUNT 1200000
#define FIELDS unsigned long noise[4];
#include "case.h"

static void prepare(struct node *node, long i)
{
    for (int k = 0; k < 4; k++)
        node->noise[k] = mix(i + 1, k);
}

static void *free_half(void *first)
{
    for (long i = (long)first; i < (long)first + COUNT / 2; i++)
        free(nodes[i]);
    return NULL;
}

int main(void)
{
    memset(nodes, 1, sizeof nodes);
    long before = anonymous_kib();
    build(prepare);
    report("full");
    long full = anonymous_kib() - before;
    free_half(0);
    witness_that(anonymous_kib() - before < full * 7 / 10, "after half is freed");
    join_thread(start_thread(free_half, COUNT / 2));
    witness_that(anonymous_kib() - before < full * 3 / 10, "after all is freed");
    build(prepare);
    report("again");
}
