// At the limit, a hole that one site has left serves another.
// expect: wide
// reason: out-of-space
#include "limit.h"

int main(void)
{
    set_limit(RLIMIT_DATA, 64 * MIB);
    build(NULL);
    report("before");
    long bytes, refilled = 0;
    void **chain = exhaust(200, &bytes);
    for (int i = 0; i < 50000; i++) {
        void **hole = *chain;
        chain = *chain = *hole;
        free(hole);
    }
    while (refilled < 40000 && OPAQUE(refilled % 2 ? malloc(200) : calloc(1, 200)))
        refilled++;
    printf("%ld\n", refilled);
}
