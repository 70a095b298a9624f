// Blocked from before the compression, in a new thread, in a handler's mask and during sigsuspend.
// expect: compressed
#include "case.h"

static int segv_is_blocked(void)
{
    sigset_t mask;
    CHECK(pthread_sigmask(SIG_BLOCK, NULL, &mask) == 0);
    return sigismember(&mask, SIGSEGV);
}

static void *in_thread(void *unused)
{
    nodes[100]->unused[0] = 1;
    return (void *)(long)segv_is_blocked();
}

static void in_handler(int signal)
{
    nodes[200]->unused[7] = signal;
    nodes[201]->value = segv_is_blocked();
}

int main(void)
{
    sigset_t all, none;
    sigfillset(&all);
    sigemptyset(&none);
    CHECK(sigprocmask(SIG_SETMASK, &all, NULL) == 0);
    build(NULL);
    printf("main %d\n", segv_is_blocked());
    printf("thread %ld\n", join_thread(start_thread(in_thread, 0)));

    CHECK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = in_handler, .sa_mask = all}, NULL) == 0);
    raise(SIGUSR1);
    sigdelset(&all, SIGUSR1);
    CHECK(sigsuspend(&all) == -1 && errno == EINTR);
    report("suspended");

    CHECK(sigprocmask(SIG_SETMASK, &none, NULL) == 0);
    raise(SIGUSR1);
    printf("after the handler %d\n", segv_is_blocked());
    report("end");
}
