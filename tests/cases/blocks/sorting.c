// qsort on an array of cells, and on a table of pointers to them, compares the same values in the same order.
// cells: 88
// cells: 8
// options: --max-slowdown off
// expect: any-pool
// max-slow-accesses: 5000
#include "cells.h"

static unsigned long comparisons;

static int by_value(const void *first, const void *second)
{
    const struct cell *a = first, *b = second;
    comparisons = mix(mix(comparisons, a->value), b->value);
    return a->value != b->value ? (a->value > b->value) - (a->value < b->value) : a->small[0] - b->small[0];
}

static int by_target(const void *first, const void *second)
{
    return by_value(*(struct cell *const *)second, *(struct cell *const *)first);
}

static int by_small(const void *first, const void *second)
{
    return ((const struct cell *)first)->small[0] - ((const struct cell *)second)->small[0];
}

static int by_long(const void *first, const void *second)
{
    return (int)(*(const long *)second - *(const long *)first);
}

int main(void)
{
    struct cell *cells = build(), **table = malloc(OPAQUE((size_t)COUNT) * sizeof *table);
    for (long i = 0; i < COUNT; i++)
        table[i] = OPAQUE(&cells[i * 7919 % COUNT]);
    qsort(table, COUNT, sizeof *table, by_target);
    unsigned long hash = 0;
    for (long i = 0; i < COUNT; i++)
        hash = mix(hash, table[i] - cells);
    printf("%lx\n", hash);
    qsort(cells, COUNT, sizeof *cells, by_value);
    report("sorted", cells);
    /* Elements of two cells, and a few that start inside one. */
    qsort(cells + 1, COUNT / 2 - 1, 2 * sizeof *cells, by_small);
    qsort(&cells[7].value, 20, sizeof *cells, by_long);
    report("sorted again", cells);
    printf("%lx\n", comparisons);
    witness(&cells[COUNT / 2], "after qsort");
}
