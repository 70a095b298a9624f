// Threads are already walking and allocating when the pool is first compressed.
// expect: compressed
#include "case.h"

static void *grow(void *number)
{
    struct node *head = NULL;
    unsigned long hash = 0;
    for (int i = 0; i < COUNT; i++) {
        struct node *node = new_node((long)number);
        node->next = head;
        head = node;
        for (int step = 0; node && step < 20; step++, node = node->next)
            hash = mix(hash, node->value++);
    }
    nodes[(long)number] = head;
    return (void *)hash;
}

int main(void)
{
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        threads[i] = start_thread(grow, i);
    for (int i = 0; i < 4; i++)
        printf("%lx\n", join_thread(threads[i]));
    witness(nodes[0], "after the threads");
    report("end");
}
