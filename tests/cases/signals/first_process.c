// As the first process of a container, a program is deaf to signals that it has no handler for,
// SIGSEGV included, and still dies of its own trap.
// confine: pid-1
// expect: no-stats
// signal: SIGTRAP
#include "case.h"

int main(void)
{
    build(NULL);
    CHECK(getpid() == 1 && raise(SIGSEGV) == 0 && raise(SIGSYS) == 0 && raise(SIGTRAP) == 0);
    report("deaf");
    witness(nodes[5000], "after the signals");
    __asm__ volatile("int3");
    report("after the trap");
}
