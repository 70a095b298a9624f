// flags: -fno-builtin
// expect: compressed
#include "case.h"

static int by_address(const void *a, const void *b)
{
    return (*(uintptr_t *)a > *(uintptr_t *)b) - (*(uintptr_t *)a < *(uintptr_t *)b);
}

int main(void)
{
    build(NULL);
    static void *blocks[15000];
    for (int i = 0; i < 15000; i++)
        blocks[i] = i % 8 > 1 ? malloc(0) : i % 8 ? calloc(0, 8) : realloc(NULL, 0);
    qsort(blocks, 15000, sizeof *blocks, by_address);
    for (int i = 0; i < 15000; i++)
        CHECK(blocks[i] && (uintptr_t)blocks[i] % 16 == 0 && (i == 0 || blocks[i] != blocks[i - 1]));
    errno = EDOM;
    for (int i = 0; i < 15000; i++)
        free(i % 2 ? blocks[i] : realloc(blocks[i], 40));
    free(NULL);
    CHECK(errno == EDOM);
    report("end");
}
