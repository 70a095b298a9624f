// A filter that is installed through `syscall`, before anything is watched, is noticed too.
// confine: no-new-privs
// expect: untouched
// reason: seccomp
#include "case.h"
#include "filter.h"

int main(void)
{
    nodes[0] = new_node(0);
    ALLOW_ONLY(SYS_brk, SYS_fstat, SYS_newfstatat, SYS_write, SYS_exit_group);
    for (long i = 1; i < COUNT; i++)
        nodes[i - 1]->next = nodes[i] = new_node(i % 100);
    report("end");
}
