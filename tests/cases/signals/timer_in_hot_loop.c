// The handler updates nodes, and changes their layout, under a loop that has hoisted its tests.
// expect: widened
#define FIELDS volatile long ticks;
#include "case.h"
#include <sys/time.h>

static volatile int ticks;

static void tick(int signal)
{
    if (ticks == 60)
        return;
    nodes[ticks * 300]->ticks += 1L << ticks;
    nodes[ticks * 300 + 1]->unused[ticks / 8] = ticks;
    ticks++;
}

int main(void)
{
    build(NULL);
    signal(SIGALRM, tick);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL) == 0);
    long rounds = 0;
    for (; ticks < 60; rounds++)
        EACH(node)
            node->value++;
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL) == 0);
    unsigned long hash = 0;
    EACH(node) {
        node->value -= rounds;
        hash = mix(hash, node->ticks);
    }
    printf("%lx\n", hash);
    report("end");
}
