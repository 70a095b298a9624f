// One thread is cancelled in a blocked system call and one in a hot loop. Both unwind through cleanups.
// flags: -fexceptions -fasynchronous-unwind-tables
// expect: compressed
#include "case.h"

static int ends[2];
static volatile int walks;

static void clean(void *node)
{
    ((struct node *)node)->value += 1000;
}

static NOINLINE void spin(void)
{
    for (;; walks++)
        EACH(node)
            OPAQUE(node->value);
}

static void *work(void *asynchronous)
{
    char byte;
    pthread_cleanup_push(clean, nodes[5000 + (long)asynchronous]);
    if (asynchronous) {
        pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
        OPAQUE(&spin)();
    }
    CHECK(read(ends[0], &byte, 1) == 1);
    pthread_cleanup_pop(0);
    return NULL;
}

int main(void)
{
    build(NULL);
    CHECK(pipe(ends) == 0);
    for (int asynchronous = 0; asynchronous < 2; asynchronous++) {
        pthread_t thread = start_thread(work, asynchronous);
        do
            usleep(20000);
        while (asynchronous && walks < 3);
        CHECK(pthread_cancel(thread) == 0 && join_thread(thread) == (long)PTHREAD_CANCELED);
        printf("%ld\n", nodes[5000 + asynchronous]->value);
    }
    report("end");
}
