// A comparison throws, through whatever sorts an array of cells.
// cells: 88
// options: --max-slowdown off
#include "cells.h"

static int left = 100000;

static int by_value(const void *first, const void *second)
{
    if (--left == 0)
        throw 16;
    return (int)(((const cell *)first)->value - ((const cell *)second)->value);
}

int main()
{
    cell *cells = build();
    try {
        qsort(cells, COUNT, sizeof *cells, by_value);
    } catch (int number) {
        printf("caught %d\n", number);
    }
    qsort(cells, COUNT, sizeof *cells, by_value);
    report("sorted", cells);
}
