// Threads sleep on a node's condition and on its shared futex while its chunk goes through several layouts.
// expect: widened
#include "witness.h"
#include <pthread.h>
#define FIELDS pthread_mutex_t lock; pthread_cond_t changed; long turn; int gate; long growing[4];
#include "case.h"
#include <linux/futex.h>

enum { TURNS = 400 };

static void *take_turns(void *parity)
{
    struct node *node = nodes[5000];
    for (long turn = (long)parity; turn < TURNS; turn += 2) {
        pthread_mutex_lock(&node->lock);
        while (node->turn != turn)
            pthread_cond_wait(&node->changed, &node->lock);
        node->turn++;
        if (turn % 40 == 0)
            node->next->growing[turn / 40 % 4] = 100L << turn / 160 * 8;
        pthread_cond_broadcast(&node->changed);
        pthread_mutex_unlock(&node->lock);
    }
    return NULL;
}

static void *wait_at_gate(void *unused)
{
    int *gate = &nodes[5002]->gate;
    while (!__atomic_load_n(gate, __ATOMIC_ACQUIRE))
        CHECK(syscall(SYS_futex, gate, FUTEX_WAIT, 0, NULL) == 0 || errno == EAGAIN);
    return NULL;
}

int main(void)
{
    build(NULL);
    pthread_t sleeper = start_thread(wait_at_gate, 0), other = start_thread(take_turns, 1);
    take_turns(0);
    join_thread(other);
    witness(nodes[5000], "while a thread sleeps on it");
    __atomic_store_n(&nodes[5002]->gate, 1, __ATOMIC_RELEASE);
    CHECK(syscall(SYS_futex, &nodes[5002]->gate, FUTEX_WAKE, 1) >= 0);
    join_thread(sleeper);
    printf("%ld\n", nodes[5000]->turn);
    report("end");
}
