// The handler's frame predates ptrpress's watch, and its return brings back a mask and a stack.
// expect: compressed
#include "case.h"

static char stack[1 << 16];

static void handle(int signal)
{
    (void)signal;
    build(NULL);
    report("in the handler");
}

static void show(const char *moment)
{
    sigset_t mask;
    stack_t current;
    CHECK(sigprocmask(SIG_BLOCK, NULL, &mask) == 0 && sigaltstack(NULL, &current) == 0);
    printf("%d %d %d %d\n", sigismember(&mask, SIGSEGV), sigismember(&mask, SIGUSR1), current.ss_sp == stack,
           current.ss_flags);
    report(moment);
}

int main(void)
{
    CHECK(sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL) == 0);
    CHECK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handle, .sa_flags = SA_ONSTACK}, NULL) == 0);
    sigset_t segv;
    sigemptyset(&segv);
    sigaddset(&segv, SIGSEGV);
    CHECK(sigprocmask(SIG_BLOCK, &segv, NULL) == 0);
    raise(SIGUSR1);

    /* The alternate stack is the program's to use now. */
    memset(stack, 1, sizeof stack);
    OPAQUE(nodes[5000])->value = 1L << 40;
    show("after the handler");
    printf("%lx\n", mix_bytes(0, stack, sizeof stack));
}
