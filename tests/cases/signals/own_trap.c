// A breakpoint of the program's own is not one of the runtime's.
// expect: no-stats
// signal: SIGTRAP
#include "case.h"

static volatile int traps;

static void count(int signal)
{
    traps++;
}

int main(void)
{
    build(NULL);
    signal(SIGTRAP, count);
    EACH(node)
        if (node->value == 99)
            __asm__ volatile("int3");
    printf("%d traps\n", traps);
    report("before");
    signal(SIGTRAP, SIG_DFL);
    __asm__ volatile("int3");
}
