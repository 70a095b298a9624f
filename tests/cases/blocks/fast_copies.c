// Whole cells are moved and cleared as records, by libc's functions and by string instructions.
// cells: 88
// flags: -fno-builtin
// max-slow-accesses: 2000
#include "cells.h"

int main(void)
{
    struct cell *cells = build();
    for (long round = 0; round < 20; round++) {
        memmove(cells + 1 + round, cells, (COUNT - 100) * sizeof *cells);
        memmove(cells, cells + 7, (COUNT - 100) * sizeof *cells);
        memset(cells + 1000 * round, 0, 300 * sizeof *cells);
        void *to = cells + 20000 + round, *from = cells + round;
        size_t words = 5000 * sizeof *cells / 8;
        __asm__ volatile("rep movsq" : "+D"(to), "+S"(from), "+c"(words) : : "memory");
        CHECK(to == cells + 25000 + round && from == cells + 5000 + round && words == 0);
        words = 100 * sizeof *cells / 8;
        __asm__ volatile("rep stosq" : "+D"(to), "+c"(words) : "a"(0L) : "memory");
    }
    report("after", cells);
}
