// A vast table of which little is touched takes no more memory than natively, and calloc clears a reused block.
// cells: 88
// expect: any-pool
#include "cells.h"

enum { VAST = 4000000 };

static NOINLINE struct cell *zeroed(long count)
{
    struct cell *cells = calloc(OPAQUE(count), sizeof *cells);
    CHECK(cells);
    return OPAQUE(cells);
}

int main(void)
{
    long before = anonymous_kib();
    struct cell *cells = zeroed(VAST);
    for (long i = 0; i < VAST; i += 20000)
        fill(cells, i, i + 40);
    witness(&cells[VAST / 2], "when sparse");
    give_moments();
    /* Pages that have only been read take no memory either, in any layout. */
    unsigned long hash = checksum(cells, VAST, cells);
    cells[VAST - 1].value = 1L << 40;
    for (long i = 0; i < VAST; i += 20000)
        hash = mix(hash, checksum(cells + i, 50, cells));
    witness_that(anonymous_kib() - before < 12 << 10, "in little memory");
    free(cells);

    for (long count = 900; count < 100000; count *= 3) {
        for (int round = 0; round < 3; round++) {
            cells = zeroed(count);
            hash = mix(hash, checksum(cells, count, cells));
            fill(cells, 0, count);
            free(cells);
        }
    }
    printf("%lx\n", hash);
}
