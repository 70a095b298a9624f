// Threads count in some chunks while another keeps switching the pool, a timer's handler reads others, and
// children check the whole list. The last chunks skip every generation but the first and the last.
// expect: widened
#define COUNT 60000
#define FIELDS long counts[2]; long shared; long growing[6];
#include "case.h"
#include <sys/time.h>

enum { BUSY = 30000, LAPS = 12 };
static volatile long seen;

static void on_timer(int signal)
{
    struct node *node = nodes[(seen++ * 4099) % BUSY];
    if (node->value > 99 || node->next->value > 99)
        abort();
}

static void *count(void *own)
{
    for (int lap = 0; lap < LAPS; lap++)
        for (long i = 0; i < BUSY; i += 7) {
            struct node *node = nodes[(i * 4111 + (long)own * 13) % BUSY];
            node->counts[(long)own] += 1L << lap;
            __atomic_fetch_add(&node->shared, 1, __ATOMIC_RELAXED);
        }
    return NULL;
}

int main(void)
{
    build(NULL);
    unsigned long expected = checksum(), hash = 0;
    CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_timer, .sa_flags = SA_RESTART}, NULL) == 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 1500}, {0, 1500}}, NULL) == 0);
    pthread_t threads[] = {start_thread(count, 0), start_thread(count, 1)};
    for (int step = 0; step < 18; step++) {
        OPAQUE(nodes[step * 1500])->growing[step % 6] = 0x7fL << step / 6 * 8;
        if (step % 6 == 5) {
            pid_t child = fork();
            if (child == 0)
                _exit(checksum() != expected);
            CHECK(wait_for(child) == 0);
        }
    }
    join_thread(threads[0]), join_thread(threads[1]);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL) == 0);
    EACH(node)
        hash = mix_bytes(hash, node->counts, 9 * sizeof(long));
    printf("%lx\n", hash);
    report("end");
}
