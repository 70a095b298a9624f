/* A node whose first 64 bytes mix the encodings, for the cases that move several fields at once. */
#define FIELDS struct node *link; long negative; long constant; long zero; unsigned long raw; int pair[2];
#include "case.h"
#include <immintrin.h>

static void prepare(struct node *node, long i)
{
    node->link = nodes[i / 2];
    node->negative = -i;
    node->constant = 99;
    node->raw = mix(i, i);
    node->pair[0] = i % 7;
    node->pair[1] = i;
}

static void report_fields(void)
{
    unsigned long hash = 0;
    EACH(node)
        hash = mix_bytes(mix(hash, node->link->value), &node->negative, 40);
    printf("%lx\n", hash);
    report("end");
}
