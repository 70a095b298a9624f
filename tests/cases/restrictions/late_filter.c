// A filter that comes after the first malloc need not allow what glibc does only at its first, nor
// anything of the runtime's: not for a free, a new site, a large block or the report at exit.
// expect: wide
// reason: seccomp
#include "case.h"
#include "filter.h"
#include <malloc.h>

int main(void)
{
    // Not `build`, whose witness would use glibc's heap.
    for (long i = 0; i < COUNT; i++)
        nodes[i] = new_node(i % 100);
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    ALLOW_ONLY(SYS_fstat, SYS_newfstatat, SYS_write, SYS_exit_group);
    for (long i = 1; i < COUNT; i += 2)
        free(nodes[i]);
    for (long i = 1; i < COUNT; i += 2)
        nodes[i] = new_node(1L << 40);
    CHECK(OPAQUE(malloc(24)) && OPAQUE(malloc(5000)) && mallinfo2().uordblks > 0);
    for (long i = 1; i < COUNT; i++)
        nodes[i - 1]->next = nodes[i];
    report("end");
}
