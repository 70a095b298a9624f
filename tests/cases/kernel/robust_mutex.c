// The kernel marks a node's mutex when its owner ends, and wakes the waiter. Then the chunk is compressed again.
// expect: compressed
#include "witness.h"
#include <pthread.h>
#define FIELDS pthread_mutex_t lock;
#include "case.h"

static volatile int is_locked;

static void *lock_and_end(void *unused)
{
    CHECK(pthread_mutex_lock(&nodes[5000]->lock) == 0);
    is_locked = 1;
    usleep(50000);
    return NULL;
}

int main(void)
{
    build(NULL);
    pthread_mutexattr_t robust;
    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_t *lock = &nodes[5000]->lock;
    CHECK(pthread_mutex_init(lock, &robust) == 0);
    pthread_t thread = start_thread(lock_and_end, 0);
    while (!is_locked)
        usleep(100);
    CHECK(pthread_mutex_lock(lock) == EOWNERDEAD && pthread_mutex_consistent(lock) == 0);
    CHECK(pthread_mutex_unlock(lock) == 0);
    join_thread(thread);
    while (figure("/proc/self/status", "Threads:") > 1)
        usleep(100);
    for (int i = 0; i < 1000; i++)
        getppid();
    witness(nodes[5000], "once the owner has gone");
    report("end");
}
