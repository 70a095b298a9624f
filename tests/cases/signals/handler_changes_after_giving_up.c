// After ptrpress has given up, a threaded program still sees its own handlers and masks.
// expect: wide
#include "case.h"

static pthread_barrier_t barrier;

static void *blocked(void *unused)
{
    sigset_t mask;
    sigfillset(&mask);
    CHECK(pthread_sigmask(SIG_BLOCK, &mask, NULL) == 0);
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    stack_t stack;
    CHECK(pthread_sigmask(SIG_BLOCK, NULL, &mask) == 0 && sigaltstack(NULL, &stack) == 0);
    printf("%d %d\n", sigismember(&mask, SIGSEGV), stack.ss_flags);
    report("in the thread");
    return unused;
}

int main(void)
{
    build(NULL);
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_t thread = start_thread(blocked, 0);
    pthread_barrier_wait(&barrier);
    /* The start of ptrpress's arena. */
    void *fixed = (void *)(0x30L << 40);
    CHECK(mmap(fixed, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == fixed);
    printf("%d\n", signal(SIGSEGV, SIG_IGN) == SIG_DFL);
    pthread_barrier_wait(&barrier);
    join_thread(thread);
}
