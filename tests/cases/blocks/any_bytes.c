// Copies and fills that take no notice of the cells leave every byte right, whatever becomes of the layout.
// expect: any-pool
// cells: 88
// flags: -fno-builtin
#include "cells.h"

int main(void)
{
    struct cell *cells = build();
    for (long i = 0; i < COUNT; i++)
        cells[i].link = NULL;
    char *bytes = (char *)cells;
    memmove(bytes + 88 * 5000 + 3, bytes + 3, 88 * 300 + 41);
    memmove(bytes + 88 * 100 + 16, bytes + 8, 40000);
    memset(bytes + 88 * 9000 + 5, 1, 88 * 5000 + 7);
    memmove(bytes + 13, bytes + 88 * 8990, 5000);
    unsigned long hash = 0;
    for (size_t i = 0; i < COUNT * sizeof *cells; i++)
        hash = mix(hash, ((volatile unsigned char *)bytes)[i]);
    printf("%lx\n", hash);
}
