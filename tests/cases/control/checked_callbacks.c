// Callbacks that are stored in records, called and tail-called by several threads under a timer's
// signals, and exchanged for more functions than a call is checked for.
// expect: compressed
// emits: trap:destination
#define FIELDS unsigned long (*visit)(const struct node *, int);
#include "case.h"
#include <dlfcn.h>
#include <execinfo.h>
#include <sys/time.h>

#define DEPTH 20

#define VISITOR(n) \
    static unsigned long call##n(const struct node *node, int depth) \
    { \
        const struct node *next = node->next; \
        return depth ? OPAQUE(next->visit(next, depth - 1)) * (n + 2) + node->value : n; \
    } \
    static unsigned long jump##n(const struct node *node, int depth) \
    { \
        const struct node *next = node->next; \
        return depth ? next->visit(next, depth - 1) : node->value + n; \
    }
#define ALL(each) each(0) each(1) each(2) each(3) each(4) each(5) each(6) each(7)
#define PAIR(n) call##n, jump##n,
ALL(VISITOR)
static unsigned long (*const visitors[])(const struct node *, int) = {ALL(PAIR)};

static int kinds = 2;
static volatile int strangers;

static void choose(struct node *node, long i)
{
    node->visit = visitors[(mix(mix(1, i), 0) >> 40) % kinds];
}

static void on_tick(int signal)
{
    (void)signal;
    void *frames[2 * DEPTH];
    int count = backtrace(frames, 2 * DEPTH);
    Dl_info module;
    for (int i = 0; i < count; i++)
        strangers += !dladdr(frames[i], &module);
}

static NOINLINE void *walk(void *first)
{
    unsigned long hash = 0;
    for (long i = (long)first; i < COUNT - DEPTH - 1; i += 2)
        hash = mix(hash, nodes[i]->visit(nodes[i], DEPTH));
    return (void *)hash;
}

int main(void)
{
    on_tick(0);
    build(choose);
    signal(SIGALRM, on_tick);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, NULL);
    for (; kinds <= 16; kinds *= 2) {
        for (long i = 0; i < COUNT; i++)
            choose(nodes[i], i);
        printf("%d kinds: %p", kinds, walk(0));
        pthread_t threads[] = {start_thread(walk, 0), start_thread(walk, 1)};
        printf(" %lx", join_thread(threads[0]));
        printf(" %lx\n", join_thread(threads[1]));
    }
    signal(SIGALRM, SIG_IGN);
    printf("%d unknown return addresses\n", strangers);
}
