// glibc's heap gets huge pages while its blocks are filled and not otherwise, and still shrinks when they are freed.
// expect: compressed
#include "case.h"
#include <sys/mman.h>

enum { MIB = 1 << 20, COLLAPSE = 25, BLOCK_BYTES = 50000, BLOCKS = 1000 };

static char *blocks[BLOCKS];

static int has_huge_pages(void)
{
    char *area = mmap(NULL, 4 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(area != MAP_FAILED);
    char *page = area + (-(uintptr_t)area & (2 * MIB - 1));
    *page = 1;
    int has_them = madvise(page, 2 * MIB, COLLAPSE) == 0;
    munmap(area, 4 * MIB);
    return has_them;
}

static long huge_mebibytes(void) { return figure("/proc/self/smaps_rollup", "AnonHugePages:") / 1024; }

/* Says how many more huge pages the process has then. */
static long allocate(int count, size_t written)
{
    long before = huge_mebibytes();
    for (int i = 0; i < count; i++) {
        CHECK(blocks[i] = malloc(BLOCK_BYTES));
        for (size_t at = 0; at < written; at++)
            blocks[i][at] = 'a' + (at * at / 7 + i) % 26;
    }
    return huge_mebibytes() - before;
}

int main(void)
{
    REQUIRE(has_huge_pages());
    build(NULL);
    /* Now, or its buffer would be at the top of the heap. */
    report("start");
    witness_that(allocate(BLOCKS, 200) == 0, "sparse");
    witness_that(allocate(BLOCKS, BLOCK_BYTES) >= 32, "filled");
    char *top = sbrk(0);
    for (int i = BLOCKS - 1; i >= 0; i--) {
        putchar(blocks[i][BLOCK_BYTES - 1]);
        free(blocks[i]);
    }
    witness_that(top - (char *)sbrk(0) > 32 * MIB, "freed");
    report("end");
}
