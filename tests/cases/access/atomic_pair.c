// A locked instruction on two words gets them raw and aligned, and loses no update on the way.
// flags: -mcx16
// expect: widened
#define FIELDS unsigned __int128 pair;
#include "case.h"

static void *work(void *unused)
{
    for (int i = 0; i < 10000; i++)
        __sync_fetch_and_add(&nodes[5000]->pair, ((unsigned __int128)1 << 64) + (1UL << 62));
    return unused;
}

int main(void)
{
    build(NULL);
    pthread_t threads[] = {start_thread(work, 0), start_thread(work, 0)};
    join_thread(threads[0]);
    join_thread(threads[1]);
    printf("%lx\n", mix_bytes(0, &nodes[5000]->pair, 16));
    report("end");
}
