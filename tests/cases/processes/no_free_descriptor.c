// With every descriptor in use, a pool is still compressed, a thread started and the stats written.
#include "case.h"
#include <sys/resource.h>

static void *work(void *unused)
{
    return (void *)checksum();
}

int main(void)
{
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){16, 16}) == 0);
    while (dup(1) >= 0) {}
    for (long i = 0; i < COUNT; i++)
        if (nodes[i] = new_node(i % 100), i)
            nodes[i - 1]->next = nodes[i];
    printf("%lx\n", join_thread(start_thread(work, 0)));
    CHECK(fcntl(15, F_GETFD) == 0 && dup(1) == -1);
}
