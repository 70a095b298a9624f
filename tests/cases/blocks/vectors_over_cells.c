// Vectors move several pointers of a table at once, and parts of two cells, also where the cells are in two chunks.
// cells: 8
// cells: 24
// expect: any-pool
// max-slow-accesses: 3000
#include "cells.h"
#include <immintrin.h>

struct entry {
    const char *name;
    long unused, number;
};

static const char names[] = "abcdefgh";

static NOINLINE void shift(char *bytes, long count, long step)
{
    for (long i = 0; i + 4 < count; i++, bytes += step)
        _mm_storeu_si128((__m128i *)OPAQUE(bytes), _mm_loadu_si128((__m128i *)(bytes + 2 * step)));
}

int main(void)
{
    struct entry **table = malloc(OPAQUE((size_t)COUNT) * sizeof *table);
    struct entry *entries = malloc(OPAQUE((size_t)COUNT) * sizeof *entries);
    for (long i = 0; i < COUNT; i++) {
        table[i] = OPAQUE(entries + i * i % COUNT);
        entries[i] = (struct entry){OPAQUE(names + i % 5), 0, i % 200};
    }
    give_moments();
    unsigned long hash = 0;
    for (int round = 0; round < 3; round++) {
        shift((char *)table, COUNT, sizeof *table);
        shift((char *)&entries->number, COUNT, sizeof *entries);
        /* Only some chunks get the wider layout. */
        entries[4097 + 8192 * round].number = 1L << (10 * round + 10);
        for (long i = 0; i < COUNT; i += 1 + 5000 * (i % 4096 > 10))
            hash = mix(hash, table[i]->number + *entries[i].name + entries[i].number);
    }
    for (long i = 0; i < COUNT; i++)
        hash = mix(hash, table[i]->number + *entries[i].name + entries[i].number);
    witness(table + COUNT / 2, "a table");
    witness(entries + COUNT / 2, "entries");
    printf("%lx\n", hash);
}
