// flags: -fno-builtin
// expect: compressed
#define COUNT 50000
#include "case.h"
#include <malloc.h>

int main(void)
{
    build(NULL);
    static char *blocks[3000];
    for (size_t alignment = 8; alignment <= 8192; alignment *= 2) {
        for (int i = 0; i < 3000; i += 3) {
            CHECK(posix_memalign((void **)&blocks[i], alignment, 40) == 0);
            blocks[i + 1] = aligned_alloc(alignment, alignment);
            blocks[i + 2] = memalign(alignment, 72);
        }
        for (int i = 0; i < 3000; i++) {
            CHECK(blocks[i] && (uintptr_t)blocks[i] % alignment == 0 && malloc_usable_size(blocks[i]) >= 8);
            blocks[i][7] = i;
        }
        for (int i = 0; i < 3000; i++) {
            char *block = i % 2 ? realloc(blocks[i], 100) : blocks[i];
            CHECK(block[7] == (char)i);
            free(block);
        }
    }
    void *untouched = &untouched, *page = valloc(10), *pages = pvalloc(5000);
    CHECK(posix_memalign(&untouched, 24, 8) == EINVAL && posix_memalign(&untouched, 4, 8) == EINVAL);
    CHECK(untouched == &untouched && ((uintptr_t)page | (uintptr_t)pages) % 4096 == 0 && malloc_usable_size(pages) >= 8192);
    free(page);
    free(pages);
    report("end");
}
