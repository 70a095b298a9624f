// A limit on address space makes the runtime retreat, and blocks are still resized and freed.
// expect: wide
// cells: 88
#include "cells.h"
#include <sys/resource.h>

int main(void)
{
    struct cell *cells = build(), *origin = cells;
    rlim_t limit = (figure("/proc/self/status", "VmSize:") << 10) + (64 << 20);
    CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){limit, limit}) == 0);
    void *taken[256];
    int count = 0;
    while (count < 256 && (taken[count] = malloc(1 << 20)))
        count++;
    CHECK(count >= 32 && count < 256);
    while (count > 0)
        free(taken[--count]);
    CHECK(cells = realloc(cells, 3 * COUNT * sizeof *cells));
    printf("%lx\n", checksum(cells, COUNT, origin));
    free(cells);
}
