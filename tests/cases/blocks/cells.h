/* The array of cells that a case compresses before it meets its hazard. A cell's size divides no page. */
#pragma once
#include "witness.h"
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <sys/wait.h>

#ifndef COUNT
#define COUNT 30000
#endif

struct cell {
    struct cell *link;
    long value;
    int small[2];
    /* Keeps compression worthwhile whatever the case does to the other fields. */
    long unused[8];
};

static inline unsigned long mix(unsigned long hash, unsigned long value)
{
    return (hash ^ hash >> 29) * 0x9e3779b97f4a7c15 + value;
}

/* Each cell links to an earlier one. */
static NOINLINE __attribute__((unused)) void fill(struct cell *cells, long from, long to)
{
    for (long i = from; i < to; i++) {
        cells[i] = (struct cell){cells + (i * 7919 % (i + 1) + i / 2) % (i + 1), i % 1000, {(int)(i % 3), 1}, {0}};
        BARRIER();
    }
}

/* --stress strikes at system calls and allocations, of which these programs have few. */
static inline void give_moments(void)
{
    for (int i = 0; i < 2000; i++)
        getppid();
}

static inline struct cell *build(void)
{
    struct cell *cells = (struct cell *)malloc(OPAQUE((size_t)COUNT) * sizeof *cells);
    CHECK(cells);
    fill(cells, 0, COUNT);
    witness(&cells[COUNT / 2], "after build");
    give_moments();
    return OPAQUE(cells);
}

/* A link counts by its distance from `origin`, and is not followed. */
static NOINLINE __attribute__((unused)) unsigned long checksum(const struct cell *cells, long count, const void *origin)
{
    unsigned long hash = 0;
    for (const struct cell *cell = cells; cell < cells + count; cell++) {
        hash = mix(hash, cell->link ? (uintptr_t)cell->link - (uintptr_t)origin : 1);
        hash = mix(mix(mix(hash, cell->value), cell->small[0] + 3L * cell->small[1]), cell->unused[0] ^ cell->unused[7]);
    }
    return hash;
}

static inline void report(const char *moment, const struct cell *cells)
{
    printf("%s: %lx\n", moment, checksum(cells, COUNT, cells));
    fflush(stdout);
}
