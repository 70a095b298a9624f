// memmove, memcpy and memset of many cells, from any byte to any byte, agree with a copy that is in no pool.
// cells: 88
// flags: -fno-builtin
// options: --max-slowdown off
#include "cells.h"
#include <sys/mman.h>

enum { BYTES = COUNT * sizeof(struct cell), CELL = sizeof(struct cell) };

static unsigned long state = 1;

static size_t below(size_t limit)
{
    state = state * 6364136223846793005 + 1;
    return (state >> 24) % limit;
}

int main(void)
{
    char *pooled = (char *)build();
    char *plain = mmap(NULL, 2 * BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *spare = plain + BYTES;
    memcpy(plain, pooled, BYTES);
    for (int round = 0; round < 200; round++) {
        size_t skip = 8 * below(CELL / 8), len = 8 * below(round % 8 ? 1000 : 100000);
        size_t from = CELL * below(COUNT / 2) + skip;
        size_t to = round % 3 || from < 40 * CELL ? CELL * below(COUNT / 2) + skip : from + CELL * below(80) - 40 * CELL;
        switch (round % 5) {
        case 0:
            memset(pooled + to, 0, len);
            memset(plain + to, 0, len);
            break;
        case 1:
            /* Through memory of the program's own, with a value that no field has room for yet. */
            memcpy(spare, pooled + from, len);
            CHECK(memcmp(spare, plain + from, len) == 0);
            if (skip == 0 && len >= CELL)
                ((struct cell *)spare)->value = -(1L << round / 5);
            memcpy(pooled + to, spare, len);
            memcpy(plain + to, spare, len);
            break;
        default:
            memmove(pooled + to, pooled + from, len);
            memmove(plain + to, plain + from, len);
        }
    }
    witness(pooled + BYTES / 2, "after whole words");
    report("moved", (struct cell *)pooled);
    memcpy(spare, pooled, BYTES);
    CHECK(memcmp(spare, plain, BYTES) == 0);

    /* A copy ends at the first page that is not there, with the program's own fault. */
    pid_t child = fork();
    if (child == 0) {
        munmap(spare + 100 * 4096 - BYTES % 4096, 4096);
        memcpy(spare, pooled, BYTES);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    printf("signal %d\n", WTERMSIG(status));
}
