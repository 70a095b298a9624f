// Dispositions set after the compression, by each of libc's ways, neither see nor break its faults.
// expect: compressed
#include "case.h"

static volatile int calls;

static void count(int signal)
{
    calls += signal == SIGSEGV;
}

int main(void)
{
    build(NULL);
    CHECK(signal(SIGSEGV, count) == SIG_DFL);
    nodes[100]->unused[0] = 1;
    raise(SIGSEGV);
    CHECK(signal(SIGSEGV, SIG_IGN) == count);
    nodes[200]->unused[1] = 2;
    raise(SIGSEGV);
    CHECK(sysv_signal(SIGSEGV, count) == SIG_IGN);
    nodes[300]->unused[2] = 3;
    raise(SIGSEGV);
    CHECK(signal(SIGSEGV, SIG_DFL) == SIG_DFL);
    nodes[400]->unused[7] = 4;
    printf("%d calls\n", calls);
    report("end");
}
