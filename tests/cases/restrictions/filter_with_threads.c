// The same for threads: one that has allocated before, and one that only frees afterwards.
// confine: no-new-privs
// expect: wide
// reason: seccomp
#include "case.h"
#include "filter.h"

static pthread_barrier_t barrier;

static void *work(void *allocates)
{
    void *own = allocates ? OPAQUE(malloc(40)) : NULL;
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    if (own)
        CHECK(OPAQUE(malloc(5000)));
    free(own);
    pthread_barrier_wait(&barrier);
    for (;;)
        pthread_barrier_wait(&barrier);
}

int main(void)
{
    build(NULL);
    CHECK(pthread_barrier_init(&barrier, NULL, 3) == 0);
    start_thread(work, 0), start_thread(work, 1);
    pthread_barrier_wait(&barrier);
    report("before");
    ALLOW_ONLY(SYS_futex, SYS_write, SYS_mprotect, SYS_rt_sigreturn, SYS_exit_group);
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    report("end");
}
