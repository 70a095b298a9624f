// Threads that race for the last of the room cannot take what a switch is using.
// env: MALLOC_ARENA_MAX=1
// expect: wide
#define COUNT 200000
#include "limit.h"

static void *work(void *size)
{
    long bytes;
    for (int round = 0; round < 8; round++) {
        void **chain = exhaust((size_t)size, &bytes);
        nodes[(size_t)size % COUNT]->unused[round] = 1L << 60;
        release(chain);
    }
    return NULL;
}

int main(void)
{
    set_limit(RLIMIT_AS, 128 * MIB);
    build(NULL);
    report("before");
    pthread_t other = start_thread(work, MIB);
    for (int i = 0; i < 8; i++)
        nodes[7]->unused[i] = 1L << 60;
    work((void *)(MIB / 2));
    join_thread(other);
    report("end");
}
