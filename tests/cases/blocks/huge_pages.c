// A block of glibc's is advised to have huge pages only if its site has filled the one before.
// expect: compressed
#include "case.h"

enum { MIB = 1 << 20 };

static int is_advised(const void *block)
{
    FILE *maps = fopen("/proc/self/smaps", "r");
    CHECK(maps);
    char line[512];
    int is_inside = 0, advised = 0;
    for (unsigned long start, end; fgets(line, sizeof line, maps);)
        if (sscanf(line, "%lx-%lx ", &start, &end) == 2)
            is_inside = start <= (uintptr_t)block && (uintptr_t)block < end;
        else if (is_inside && strncmp(line, "VmFlags:", 8) == 0)
            advised = strstr(line, " hg") != NULL;
    fclose(maps);
    return advised;
}

/* Each use is a site. Its first block shows that it has text, and that is in a pool. */
#define SERIES(share, expected)                               \
    do {                                                      \
        char *blocks[4];                                      \
        size_t bytes = 9 * MIB;                               \
        for (int i = 0; i < OPAQUE(4); i++, bytes += bytes / 2) { \
            CHECK(blocks[i] = malloc(bytes));                 \
            memset(blocks[i], 'a' + i, bytes / (share));      \
        }                                                     \
        witness_that(is_advised(blocks[3]) == (expected), #share); \
        for (int i = 0; i < 4; i++)                           \
            putchar(blocks[i][99]);                           \
    } while (0)

int main(void)
{
    REQUIRE(access("/sys/kernel/mm/transparent_hugepage/enabled", F_OK) == 0);
    build(NULL);
    SERIES(1, 1);
    /* Where every mapping has huge pages, a third is still only a third. */
    SERIES(3, 0);
    report("end");
}
