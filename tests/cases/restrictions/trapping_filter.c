// A filter's own SIGSYS reaches the program's handler, which answers for the call.
// expect: compressed
#include "case.h"
#include "filter.h"
#include <ucontext.h>

static void handler(int signal, siginfo_t *info, void *context)
{
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_RAX] = info->si_syscall + 1000;
}

static void *work(void *unused)
{
    return (void *)(long)getppid();
}

int main(void)
{
    build(NULL);
    join_thread(start_thread(work, 0));
    CHECK(sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO}, NULL) == 0);
    struct sock_filter rules[] = {LOAD(nr), IF_EQUAL(SYS_getppid, 1), RETURN(SECCOMP_RET_TRAP), RETURN(SECCOMP_RET_ALLOW)};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    install_filter(rules, 4, 0);
    printf("%d %ld\n", getppid(), join_thread(start_thread(work, 0)));
    report("end");
}
