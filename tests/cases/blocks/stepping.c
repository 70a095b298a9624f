// Loops step through cells forwards and backwards, look at their neighbours, and run over a pool's end unharmed.
// cells: 88
// max-slow-accesses: 2000
#include "cells.h"

static NOINLINE long forwards(struct cell *cell, struct cell *end)
{
    long sum = 0;
    for (cell++; cell + 1 < end; cell++) {
        cell->value = (cell[-1].value + cell[1].value + cell->small[0]) % 70000;
        sum += cell->value;
    }
    return sum;
}

static NOINLINE long backwards(struct cell *start, struct cell *cell)
{
    long sum = 0;
    for (; cell - start >= 3; cell -= 3)
        sum = sum * 3 + cell[-1].value - cell[-3].link->small[0];
    return sum;
}

/* The pointer goes far beyond the block, and is followed only inside it. */
static NOINLINE long beyond(uintptr_t address)
{
    long sum = ((struct cell *)address)->value;
    for (long i = 0; i < 40 * COUNT; i++, address += sizeof(struct cell))
        if (OPAQUE(i) < COUNT)
            sum += ((struct cell *)address)->small[1];
    return sum;
}

int main(void)
{
    struct cell *cells = build();
    for (int round = 0; round < 3; round++)
        printf("%ld %ld %ld\n", forwards(cells, cells + COUNT), backwards(cells, cells + COUNT), beyond((uintptr_t)cells));
    report("after", cells);
}
