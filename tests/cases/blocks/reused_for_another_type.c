// A block of cells is used for doubles, for text, and for cells again, without being freed.
// expect: wide
// cells: 88
#include "cells.h"

int main(void)
{
    struct cell *cells = build();
    report("cells", cells);
    double *reals = OPAQUE((double *)cells), sum = 0;
    size_t bytes = COUNT * sizeof *cells;
    for (size_t i = 0; i < bytes / 8; i++)
        reals[i] = 1.0 / (i + 1);
    BARRIER();
    for (size_t i = 0; i < bytes / 8; i++)
        sum += reals[i];
    char *text = OPAQUE((char *)cells);
    for (size_t i = 0; i < bytes; i++)
        text[i] = i + 1 < bytes ? 'a' + i % 23 : 0;
    printf("%.12f %zu\n", sum, strlen(OPAQUE(text)));
    fill(cells, 0, COUNT);
    report("cells again", cells);
}
