// One array is moved again and again by realloc, while threads read and write another in the same pool, and read
// the moving one between the moves.
// cells: 24
// flags: -pthread
#include "cells.h"

struct entry {
    const char *name;
    long number, count;
};

static const char names[] = "abcdefgh";
static struct entry *steady, *moving;
static long moving_count;
static int is_over;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static NOINLINE struct entry *resized(struct entry *entries, long before, long count)
{
    CHECK(entries = realloc(entries, count * sizeof *entries));
    for (long i = before; i < count; i++)
        entries[i] = (struct entry){names + i % 8, i, 0};
    return entries;
}

static void *read_both(void *argument)
{
    long own = (long)argument, laps = 0;
    for (; !__atomic_load_n(&is_over, __ATOMIC_ACQUIRE); laps++) {
        for (long i = own; i < COUNT; i += 3) {
            CHECK(steady[i].name == names + i % 8 && steady[i].number == i && steady[i].count == laps);
            steady[i].count++;
        }
        pthread_mutex_lock(&lock);
        for (long i = own; i < moving_count; i += 97)
            CHECK(moving[i].name == names + i % 8 && moving[i].number == i);
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

int main(void)
{
    steady = resized(NULL, 0, COUNT);
    pthread_t threads[3];
    for (long i = 0; i < 3; i++)
        CHECK(pthread_create(&threads[i], NULL, read_both, (void *)i) == 0);
    struct entry *obstacle = NULL;
    for (long count = 4000; count < 300000; count += count / 6) {
        pthread_mutex_lock(&lock);
        moving = resized(moving, moving_count, count);
        moving_count = count;
        pthread_mutex_unlock(&lock);
        struct entry *next = resized(NULL, 0, count);
        free(obstacle);
        obstacle = next;
    }
    __atomic_store_n(&is_over, 1, __ATOMIC_RELEASE);
    for (long i = 0; i < 3; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
    witness(&moving[moving_count / 2], "at the end");
    printf("%ld\n", moving[moving_count - 1].number);
}
