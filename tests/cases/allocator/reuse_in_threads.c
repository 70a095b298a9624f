// What a thread frees in bursts comes back to that thread, once each, and mallinfo2 counts it as free.
// expect: compressed
#include "case.h"
#include <malloc.h>

enum { SHARE = COUNT / 4, BURST = 24 };

static void *replace_in_bursts(void *argument)
{
    struct node **own = nodes + (long)argument * SHARE;
    unsigned long random = (long)argument + 1, hash = 0;
    for (long i = 0; i < SHARE; i++)
        own[i]->value = i;
    for (int round = 0; round < 4000; round++) {
        long first = (random = mix(random, round)) >> 40, count = 1 + round % BURST;
        for (long k = 0; k < count; k++) {
            long i = (first + k * 199) % SHARE;
            CHECK(own[i]->value == i);
            free(own[i]);
        }
        for (long k = 0; k < count; k++) {
            long i = (first + k * 199) % SHARE;
            own[i] = new_node(i);
        }
    }
    for (long i = 0; i < SHARE; i++)
        hash = mix(hash, own[i]->value);
    return (void *)hash;
}

int main(void)
{
    build(NULL);
    pthread_t threads[4];
    for (long i = 0; i < 4; i++)
        threads[i] = start_thread(replace_in_bursts, i);
    for (long i = 0; i < 4; i++)
        printf("%lx\n", join_thread(threads[i]));

    /* glibc counts the seven that it caches as in use. */
    size_t before = mallinfo2().uordblks;
    for (long i = 0; i < 30; i++)
        free(nodes[i * 301]);
    size_t freed = (before - mallinfo2().uordblks) / sizeof(struct node);
    printf("counted: %d\n", freed >= 23 && freed <= 36);
}
