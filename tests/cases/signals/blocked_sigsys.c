// SIGSYS and SIGBUS can be blocked, sent, waited for and handled, though the runtime needs both.
#include "case.h"

static volatile int handled;

static void handler(int signal)
{
    handled += signal + (syscall(SYS_getpgid, 0) > 0);
}

int main(void)
{
    build(NULL);
    sigset_t all, set;
    int taken;
    CHECK(sigfillset(&all) == 0 && sigprocmask(SIG_BLOCK, &all, NULL) == 0);
    CHECK(getppid() >= 0 && raise(SIGSYS) == 0 && raise(SIGBUS) == 0 && sigpending(&set) == 0);
    printf("pending: %d %d\n", sigismember(&set, SIGSYS), sigismember(&set, SIGBUS));
    CHECK(sigemptyset(&set) == 0 && sigaddset(&set, SIGBUS) == 0 && sigwait(&set, &taken) == 0);
    signal(SIGSYS, handler);
    printf("%d %d\n", taken, handled);
    CHECK(sigprocmask(SIG_UNBLOCK, &all, &set) == 0);
    printf("%d %d\n", sigismember(&set, SIGSYS), handled);
    report("end");
}
