// The kernel writes and reads parts of an array: a few bytes, a few cells, and several chunks.
// cells: 88
// expect: any-pool
#include "cells.h"
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>

int main(void)
{
    struct cell *cells = build();
    size_t cell = sizeof *cells;
    int file = open("cells", O_RDWR | O_CREAT | O_TRUNC, 0600);
    CHECK(write(file, cells + 100, 10000 * cell) == (ssize_t)(10000 * cell));
    CHECK(pread(file, &cells[20000].value, 3, 7 * cell + 8) == 3);
    CHECK(pread(file, cells + 4090, 20 * cell, 500 * cell) == (ssize_t)(20 * cell));
    CHECK(pread(file, cells + 12000, 9000 * cell, 0) == (ssize_t)(9000 * cell));
    CHECK(pread(file, cells + COUNT - 2, 2 * cell, cell) == (ssize_t)(2 * cell));
    struct iovec parts[] = {{cells + 5, 10 * cell}, {cells + 22000, 5000 * cell}};
    CHECK(preadv(file, parts, 2, 0) == (ssize_t)(5010 * cell));
    report("read", cells);

    /* What the kernel has had is compressed again. */
    for (int i = 0; i < 20000; i++)
        getppid();
    witness(&cells[15000], "after the calls");

    /* A path and a structure that run over several cells. */
    char *path = (char *)cells[27500].unused;
    strcpy(path, "cells");
    CHECK(stat(path, (struct stat *)&cells[29000]) == 0);
    printf("%ld bytes\n", (long)((struct stat *)&cells[29000])->st_size);
}
