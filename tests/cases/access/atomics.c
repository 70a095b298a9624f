// Four threads lose no update while their locked instructions outgrow one field after another.
// expect: compressed
#define FIELDS long counter; struct node *owner; int bits; short small;
#include "case.h"

static void *work(void *number)
{
    for (int round = 0; round < 60; round++)
        for (int i = 5000; i < 5200; i++) {
            struct node *node = nodes[i];
            __atomic_fetch_add(&node->counter, 1L << round / 2, __ATOMIC_SEQ_CST);
            __atomic_fetch_xor(&node->bits, 1 << ((long)number * 7 + round % 7), __ATOMIC_SEQ_CST);
            __atomic_fetch_sub(&node->small, 3, __ATOMIC_SEQ_CST);
            long old = __atomic_load_n(&node->value, __ATOMIC_RELAXED);
            while (!__atomic_compare_exchange_n(&node->value, &old, old + 1000, 1, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED))
                ;
            struct node *owner = __atomic_exchange_n(&node->owner, nodes[round], __ATOMIC_SEQ_CST);
            CHECK(!owner || owner->value < 60);
        }
    return NULL;
}

int main(void)
{
    build(NULL);
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        threads[i] = start_thread(work, i);
    for (int i = 0; i < 4; i++)
        join_thread(threads[i]);
    unsigned long hash = 0;
    EACH(node)
        hash = mix(mix(mix(hash, node->counter), node->bits), node->small);
    printf("%lx\n", hash);
    report("end");
}
