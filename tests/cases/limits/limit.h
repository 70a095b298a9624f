/* For cases that run into a limit. */
#pragma once
#include "case.h"
#include <sys/resource.h>

#define MIB (1L << 20)

static inline void set_limit(int resource, rlim_t bytes)
{
    struct rlimit limit = {bytes, bytes};
    CHECK(setrlimit(resource, &limit) == 0);
}

/* Allocates blocks until there are no more, and returns them as a chain. */
static NOINLINE __attribute__((unused)) void **exhaust(size_t size, long *bytes)
{
    void **chain = NULL, **block;
    for (*bytes = 0; (block = (void **)malloc(size)); *bytes += size)
        *block = chain, chain = block;
    CHECK(errno == ENOMEM);
    return chain;
}

static NOINLINE __attribute__((unused)) void release(void **chain)
{
    for (void **next; chain; chain = next)
        next = (void **)*chain, free(chain);
}
