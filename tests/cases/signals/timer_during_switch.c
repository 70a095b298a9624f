// The handler fires all through the first compression and a series of widenings, and loses no update.
// expect: widened
#define FIELDS volatile long ticks; long grown[4];
#define COUNT 100000
#include "case.h"
#include <sys/time.h>

static volatile long ticks;

static void tick(int signal)
{
    struct node *node = nodes[ticks * 7 % 500];
    if (node) {
        node->ticks++;
        ticks++;
    }
}

int main(void)
{
    CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick, .sa_flags = SA_RESTART}, NULL) == 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL) == 0);
    build(NULL);
    for (int bits = 4; bits < 64; bits *= 2)
        for (int field = 0; field < 4; field++)
            OPAQUE(nodes[bits])->grown[field] = 1L << bits;
    while (ticks < 10)
        ;
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL) == 0);
    long total = 0;
    EACH(node)
        total += node->ticks;
    CHECK(total == ticks);
    report("end");
}
