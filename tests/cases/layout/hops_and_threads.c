// The first thread turns hops into indices, with the exceptions that they have by then.
// expect: widened
// fields: 0:index:4
#include "case.h"

static struct node last = {.value = 7};

static void *walk(void *unused)
{
    return (void *)checksum();
}

int main(void)
{
    build(NULL);
    nodes[100]->next = nodes[10000];
    nodes[COUNT - 1]->next = &last;
    report("alone");
    pthread_t other = start_thread(walk, 0);
    report("together");
    printf("%lx\n", join_thread(other));
}
