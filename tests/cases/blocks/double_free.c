// Freeing a block twice ends the program, as it does with glibc.
// expect: no-stats
// signal: SIGABRT
#include "cells.h"

int main(void)
{
    struct cell *blocks[400];
    for (long i = 0; i < 400; i++)
        fill(blocks[i] = malloc(100 * sizeof(struct cell)), 0, 100);
    witness(blocks[300], "before");
    puts("freeing");
    fflush(stdout);
    close(2);
    free(blocks[300]);
    free(OPAQUE(blocks[300]));
}
