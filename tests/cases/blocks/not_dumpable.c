// A process that may not open its own files in /proc leaves large and small blocks alone, and says why.
// left: unreadable
// cells: 88
#include "cells.h"
#include <sys/fsuid.h>
#include <sys/prctl.h>

enum { SMALL = 16000 };

int main(void)
{
    struct cell *early = build();
    /* Root could open them all the same. */
    setfsuid(65534);
    CHECK(prctl(PR_SET_DUMPABLE, 0) == 0);
    CHECK(open("/proc/self/pagemap", O_RDONLY) < 0);
    struct cell *late = malloc(OPAQUE((size_t)COUNT) * sizeof *late);
    fill(late, 0, COUNT);
    /* No plan has these. */
    for (int i = 0; i < 500; i++)
        memset(OPAQUE(malloc(SMALL)), 'a', SMALL);
    memmove(early + 1, early, (COUNT - 1) * sizeof *early);
    CHECK(early = realloc(early, 2 * COUNT * sizeof *early));
    printf("%ld\n", early[COUNT - 1].value);
    report("late", late);
    setfsuid(getuid());
    CHECK(prctl(PR_SET_DUMPABLE, 1) == 0);
    report("again", build());
}
