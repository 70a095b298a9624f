// A loop that reads only a constant field must notice when another thread's store changes the layout.
// expect: widened
#define FIELDS volatile long stop;
#include "case.h"

static void *spin(void *index)
{
    struct node *node = nodes[(long)index];
    while (!node->stop)
        ;
    return (void *)node->stop;
}

int main(void)
{
    build(NULL);
    pthread_t thread = start_thread(spin, 1234);
    usleep(50000);
    nodes[1234]->stop = 1L << 40;
    printf("%lx\n", join_thread(thread));
    report("end");
}
