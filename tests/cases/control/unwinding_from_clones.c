// A handler sees the original return addresses, and a caller's pointers survive, when a signal
// arrives deep in a recursion that runs as a clone.
// expect: compressed
#include "case.h"
#include <dlfcn.h>
#include <execinfo.h>
#include <sys/time.h>

#define DEPTH 40

static long *trigger;
static volatile int strangers, ticks;

static NOINLINE long descend(const struct node *node, int depth)
{
    if (!depth)
        return node->value + *trigger;
    long below = descend(node->next, depth - 1);
    BARRIER();
    return below * 3 % 1000003 + node->value + node->next->value;
}

static int count_frames(void)
{
    void *frames[2 * DEPTH];
    int count = backtrace(frames, 2 * DEPTH);
    Dl_info module;
    for (int i = 0; i < count; i++)
        strangers += !dladdr(frames[i], &module);
    return count;
}

static void on_fault(int signal)
{
    (void)signal;
    static int faults;
    CHECK(++faults <= 3);
    printf("%d frames\n", count_frames());
    CHECK(mprotect(trigger, 4096, PROT_READ) == 0);
}

static void on_tick(int signal)
{
    (void)signal;
    count_frames();
    ticks++;
}

static unsigned long walk(void)
{
    unsigned long hash = 0;
    for (int i = 0; i < COUNT - DEPTH - 1; i += 7)
        hash = mix(hash, descend(nodes[i], OPAQUE(DEPTH)));
    return hash;
}

int main(void)
{
    count_frames();
    trigger = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    signal(SIGSEGV, on_fault);
    build(NULL);
    unsigned long expected = walk();
    for (int round = 0; round < 3; round++) {
        CHECK(mprotect(trigger, 4096, PROT_NONE) == 0);
        CHECK(walk() == expected);
    }
    signal(SIGALRM, on_tick);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, NULL);
    while (ticks < 40)
        CHECK(walk() == expected);
    signal(SIGALRM, SIG_IGN);
    printf("%lx, %d unknown return addresses\n", expected, strangers);
}
