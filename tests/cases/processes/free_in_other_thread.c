// Producers that come and go hand nodes to a consumer that checks and frees them.
// expect: compressed
#include "case.h"

enum { PRODUCERS = 12, EACH_MAKES = 5000 };
static struct node *inbox;

static void *produce(void *number)
{
    for (long i = 0; i < EACH_MAKES; i++) {
        struct node *node = new_node(i);
        CHECK(node->unused[0] == 0);
        node->unused[0] = i + 1;
        struct node *head = __atomic_load_n(&inbox, __ATOMIC_RELAXED);
        do
            node->next = head;
        while (!__atomic_compare_exchange_n(&inbox, &head, node, 1, __ATOMIC_RELEASE, __ATOMIC_RELAXED));
    }
    return NULL;
}

static void *consume(void *unused)
{
    long total = 0;
    for (long seen = 0; seen < PRODUCERS * EACH_MAKES; sched_yield())
        for (struct node *node = __atomic_exchange_n(&inbox, NULL, __ATOMIC_ACQUIRE), *next; node; node = next, seen++) {
            CHECK(node->unused[0] == node->value + 1);
            total += node->value;
            next = node->next;
            free(node);
        }
    return (void *)total;
}

int main(void)
{
    build(NULL);
    pthread_t consumer = start_thread(consume, 0);
    for (int i = 0; i < PRODUCERS; i += 2) {
        pthread_t first = start_thread(produce, i), second = start_thread(produce, i + 1);
        join_thread(first);
        join_thread(second);
    }
    printf("%ld\n", join_thread(consumer));
    report("end");
}
