// qsort on an array of cells, and on a table of pointers to them.
// cells: 88
// cells: 8
// options: --max-slowdown off
// expect: any-pool
#include "cells.h"

static int by_value(const void *first, const void *second)
{
    const struct cell *a = first, *b = second;
    return a->value != b->value ? (a->value > b->value) - (a->value < b->value) : a->small[0] - b->small[0];
}

static int by_target(const void *first, const void *second)
{
    return by_value(*(struct cell *const *)second, *(struct cell *const *)first);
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
    witness(&cells[COUNT / 2], "after qsort");
}
