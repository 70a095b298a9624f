// A real fault with SIGSEGV blocked kills the program, handler or not.
// expect: no-stats
// signal: SIGSEGV
#include "case.h"

static void leave(int signal)
{
    _exit(0);
}

int main(void)
{
    build(NULL);
    signal(SIGSEGV, leave);
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    report("before");
    *OPAQUE((volatile long *)16) = nodes[5]->value;
}
