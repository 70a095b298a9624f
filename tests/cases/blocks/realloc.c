// Arrays from one site grow side by side, by a cell and by doubling, and shrink. Each keeps its contents.
// cells: 24
#include "cells.h"
#include <malloc.h>

struct entry {
    const char *name;
    long number, unused;
};

static const char names[] = "abcdefgh";
static struct entry *arrays[3];
static long counts[3];

static NOINLINE void resize(int which, long count)
{
    struct entry *entries = realloc(arrays[which], count * sizeof *entries);
    CHECK(entries && (uintptr_t)entries % 16 == 0);
    for (long i = counts[which]; i < count; i++)
        entries[i] = (struct entry){names + i % 8, i + which, 0};
    arrays[which] = entries;
    counts[which] = count;
}

static void check(void)
{
    for (int which = 0; which < 3; which++) {
        CHECK(malloc_usable_size(arrays[which]) >= counts[which] * sizeof(struct entry));
        for (long i = 0; i < counts[which]; i++)
            CHECK(arrays[which][i].name == names + i % 8 && arrays[which][i].number == i + which);
    }
}

int main(void)
{
    for (long count = 1; count < 150000; count++) {
        resize(0, count);
        if ((count & (count - 1)) == 0)
            resize(1, 2 * count);
        if (count % 1000 == 0)
            resize(2, count);
    }
    check();
    for (int which = 0; which < 3; which++)
        witness(arrays[which] + 100000, "when grown");
    struct entry *before = arrays[1];
    resize(1, 3);
    CHECK(arrays[1] == before);
    resize(0, 70000);
    resize(2, 400000);
    resize(1, 50000);
    check();
    CHECK(realloc(arrays[0], OPAQUE((size_t)1 << 60)) == NULL && errno == ENOMEM);
    check();
    puts("done");
}
