// Contended locks reach the kernel as futexes, which work in the records.
// expect: compressed
#define FIELDS pthread_mutex_t lock;
#include "case.h"

static void *work(void *number)
{
    for (int i = 0; i < 30000; i++) {
        struct node *node = nodes[i < COUNT ? i : 5000];
        CHECK(pthread_mutex_lock(&node->lock) == 0);
        long value = node->value;
        if (i % 2500 == 0)
            usleep(200);
        node->value = value + (long)number;
        CHECK(pthread_mutex_unlock(&node->lock) == 0);
    }
    return NULL;
}

int main(void)
{
    build(NULL);
    pthread_t threads[4];
    pthread_mutex_t *held = &nodes[5000]->lock;
    CHECK(pthread_mutex_lock(held) == 0);
    for (int i = 0; i < 4; i++)
        threads[i] = start_thread(work, i + 1);
    // glibc marks a lock that is waited for with a 2.
    while (*(volatile int *)held != 2)
        usleep(100);
    CHECK(pthread_mutex_unlock(held) == 0);
    for (int i = 0; i < 4; i++)
        join_thread(threads[i]);
    witness(nodes[5000], "after the contention");
    report("end");
}
