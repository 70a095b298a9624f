/* What the samples share: the size argument, a checked malloc and a repeatable random sequence. */
#ifndef SAMPLE_H
#define SAMPLE_H

#include <inttypes.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static inline int size_argument(int argc, char **argv, int fallback)
{
    if (argc < 2)
        return fallback;
    char *end;
    long long size = strtoll(argv[1], &end, 10);
    if (argc > 2 || *end || size < 1 || size > 2000000000) {
        fprintf(stderr, "usage: %s [SIZE]\nSIZE is from 1 to 2000000000 (default %d)\n", argv[0], fallback);
        exit(2);
    }
    return (int)size;
}

static inline void *xmalloc(size_t size)
{
    void *block = malloc(size);
    if (!block) {
        fputs("out of memory\n", stderr);
        exit(1);
    }
    return block;
}

/* The high half of a 64-bit linear congruential generator. */
static inline uint32_t next_random(uint64_t *state)
{
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*state >> 32);
}

#endif
