// A thread that allocates a little costs about a page more than it does natively.
// expect: compressed
// options: --tier full
#include "case.h"

enum { THREADS = 1000 };
static pthread_barrier_t barrier;

static long resident_kib(void)
{
    char text[128] = "";
    long pages;
    CHECK(read(open("/proc/self/statm", O_RDONLY), text, sizeof text - 1) > 0 && sscanf(text, "%*d %ld", &pages) == 1);
    return pages * 4;
}

static void *hold_a_block(void *argument)
{
    char *block = OPAQUE(malloc(256));
    block[0] = 1;
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    free(block);
    return argument;
}

/* Returns what each thread has cost. */
static long run(int count)
{
    static pthread_t threads[THREADS];
    pthread_attr_t small;
    CHECK(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, 128 << 10) == 0);
    CHECK(pthread_barrier_init(&barrier, NULL, count + 1) == 0);
    long before = resident_kib();
    for (int i = 0; i < count; i++)
        REQUIRE(pthread_create(&threads[i], &small, hold_a_block, NULL) == 0);
    pthread_barrier_wait(&barrier);
    long each = (resident_kib() - before) / count;
    pthread_barrier_wait(&barrier);
    for (int i = 0; i < count; i++)
        join_thread(threads[i]);
    return each;
}

int main(void)
{
    /* One thread first, so that the others meet no system call that is new to the runtime. */
    run(1);
    /* Natively it is two pages of stack. */
    long each = run(THREADS);
    printf("%ld KiB at most\n", each < 16 ? 16 : each);
    build(NULL);
    report("end");
}
