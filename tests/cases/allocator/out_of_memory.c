// Sizes that no allocator can give, some of which wrap round when rounded up.
// flags: -fno-builtin
// expect: compressed
#include "case.h"

int main(void)
{
    build(NULL);
    const size_t sizes[] = {SIZE_MAX, SIZE_MAX - 7, SIZE_MAX - 16, 1UL << 63, (1UL << 60) + 16};
    for (int i = 0; i < 5; i++) {
        void *block;
        errno = 0;
        CHECK(malloc(sizes[i]) == NULL && errno == ENOMEM);
        errno = 0;
        CHECK(realloc(nodes[5000], sizes[i]) == NULL && errno == ENOMEM);
        CHECK(posix_memalign(&block, 64, sizes[i]) == ENOMEM);
    }
    report("end");
}
