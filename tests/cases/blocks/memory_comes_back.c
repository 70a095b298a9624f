// Freed blocks go back to the kernel, and mallinfo2 counts those in use.
// cells: 88
// expect: any-pool
#include "cells.h"
#include <malloc.h>

enum { BLOCKS = 10000, CELLS = 100 };

static struct cell *blocks[BLOCKS];

static size_t in_use(void)
{
    struct mallinfo2 info = mallinfo2();
    return info.uordblks + info.hblkhd;
}

int main(void)
{
    size_t idle = in_use();
    for (long i = 0; i < BLOCKS; i++)
        fill(blocks[i] = malloc(CELLS * sizeof(struct cell)), 0, CELLS);
    witness(blocks[BLOCKS / 2], "when full");
    CHECK(in_use() - idle >= BLOCKS * CELLS * sizeof(struct cell));
    long full = anonymous_kib();
    unsigned long hash = 0;
    for (long i = 0; i < BLOCKS; i++) {
        hash = mix(hash, checksum(blocks[i], CELLS, blocks[i]));
        free(blocks[i]);
    }
    CHECK(in_use() - idle < 1 << 20);
    witness_that(anonymous_kib() < full - (4 << 10), "and given back");
    printf("%lx\n", hash);
}
