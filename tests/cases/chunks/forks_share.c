// A child that widens a field or writes from a node goes on sharing the rest with its parent.
// expect: compressed
#define COUNT 1500000
#define FIELDS long other;
#include "case.h"

static long private_kib(void)
{
    return figure("/proc/self/smaps_rollup", "Private_Dirty:");
}

int main(void)
{
    build(NULL);
    pid_t child = fork();
    if (child == 0) {
        long before = private_kib();
        OPAQUE(nodes[COUNT / 3])->other = 1L << 40;
        CHECK(write(1, &nodes[COUNT / 2 + 65]->value, 1) == 1);
        for (int i = 0; i < 2000; i++)
            getppid();
        // The records come to over 7 MiB.
        witness_that(private_kib() - before < 3000, "in the child");
        report(" child");
        _exit(0);
    }
    CHECK(wait_for(child) == 0);
    report("end");
}
