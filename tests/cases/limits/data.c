// Under a limit on data, malloc fails only near the limit, a store still fits afterwards, and what is
// freed can be had again in any size.
// expect: wide
// reason: out-of-space
#include "limit.h"

#ifndef RESOURCE
#define RESOURCE RLIMIT_DATA
#endif

int main(void)
{
    set_limit(RESOURCE, 96 * MIB);
    build(NULL);
    const size_t sizes[] = {136, 5000, 264, 4 * MIB};
    for (int i = 0; i < 4; i++) {
        long bytes;
        void **chain = exhaust(sizes[i], &bytes);
        nodes[i]->unused[i] = 1L << 60;
        release(chain);
        printf("%zu: %d\n", sizes[i], bytes > 64 * MIB && bytes < 96 * MIB);
    }
    report("end");
}
