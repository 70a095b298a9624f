// Three threads increment their own fields of the same nodes while a fourth changes the layout again and again.
// expect: widened
#define FIELDS volatile int counts[3]; volatile char small; long grown[6];
#include "case.h"

static volatile int stop;

static void *increment(void *number)
{
    long rounds = 0;
    for (; !stop || rounds < 5; rounds++)
        EACH(node)
            node->counts[(long)number]++;
    return (void *)rounds;
}

int main(void)
{
    build(NULL);
    pthread_t threads[3];
    for (int i = 0; i < 3; i++)
        threads[i] = start_thread(increment, i);
    for (int bits = 4; bits < 64; bits *= 2)
        for (int field = 0; field < 6; field++) {
            nodes[bits]->grown[field] = 1L << bits;
            EACH(node)
                node->small++;
        }
    stop = 1;
    for (int i = 0; i < 3; i++) {
        long rounds = join_thread(threads[i]);
        EACH(node)
            CHECK(node->counts[i] == rounds && node->small == 24);
    }
    report("end");
}
