// A block becomes a stack: of a coroutine, a handler or a thread once it is compressed, and one while it is on trial.
// expect: any-pool
// left: stack
// flags: -pthread
#include "cells.h"
#include <ucontext.h>

static ucontext_t outside, inside;
static volatile long result;

static NOINLINE long descend(long depth)
{
    volatile long frame[40] = {depth};
    if (depth % 500 == 0)
        free(OPAQUE(malloc(100000)));
    return depth ? descend(depth - 1) + frame[0] : 0;
}

static void coroutine(void)
{
    result += descend(2000);
}

static void handle(int signal)
{
    result += descend(signal);
}

static void *run(void *unused)
{
    coroutine();
    return unused;
}

static void run_on(void *stack, size_t size)
{
    getcontext(&inside);
    inside.uc_stack = (stack_t){stack, 0, size};
    inside.uc_link = &outside;
    makecontext(&inside, coroutine, 0);
    swapcontext(&outside, &inside);
}

/* Each use is a site. */
#define CELLS() ({ struct cell *cells = malloc(OPAQUE(size)); fill(cells, 0, COUNT); witness(cells + COUNT / 2, "as cells"); give_moments(); cells; })

int main(void)
{
    size_t size = COUNT * sizeof(struct cell);
    run_on(CELLS(), size);

    CHECK(sigaltstack(&(stack_t){CELLS(), 0, size}, NULL) == 0);
    CHECK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handle, .sa_flags = SA_ONSTACK}, NULL) == 0);
    raise(SIGUSR1);

    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    CHECK(pthread_attr_setstack(&attributes, CELLS(), size) == 0);
    CHECK(pthread_create(&thread, &attributes, run, NULL) == 0 && pthread_join(thread, NULL) == 0);

    run_on(malloc(OPAQUE(size)), size);
    printf("%ld\n", result);
}
