// Where /proc has gone before the runtime has needed it, that is the reason given.
// expect: untouched
// reason: no-proc-maps
#include "case.h"
#include <sched.h>
#include <sys/mount.h>

static void *work(void *unused)
{
    for (long i = 0; i < COUNT; i++)
        if (nodes[i] = new_node(i % 100), i)
            nodes[i - 1]->next = nodes[i];
    return (void *)checksum();
}

int main(void)
{
    REQUIRE(unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
    REQUIRE(mount("none", "/proc", "tmpfs", 0, NULL) == 0);
    printf("%lx\n", (long)work(NULL));
    printf("%lx\n", join_thread(start_thread(work, 0)));
}
