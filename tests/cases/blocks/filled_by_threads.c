// Threads fill one array while it is on trial, and while it is given its cells.
// cells: 88
// flags: -pthread
#include "cells.h"

static struct cell *cells;
static pthread_barrier_t barrier;

static void *fill_part(void *argument)
{
    pthread_barrier_wait(&barrier);
    for (long start = 50 * (long)argument; start < COUNT; start += 200) {
        fill(cells, start, start + 50);
        CHECK(write(open("/dev/null", O_WRONLY), &cells[start].value, 8) == 8);
    }
    return NULL;
}

int main(void)
{
    pthread_t threads[4];
    pthread_barrier_init(&barrier, NULL, 4);
    cells = malloc(OPAQUE((size_t)COUNT) * sizeof *cells);
    for (long i = 0; i < 4; i++)
        CHECK(pthread_create(&threads[i], NULL, fill_part, (void *)i) == 0);
    for (long i = 0; i < 4; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
    report("filled", cells);
    witness(&cells[COUNT / 2], "at the end");
}
