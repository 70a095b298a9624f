/* Four threads put SIZE accounts in one hash table with striped locks, then update and audit it. Link with -pthread. */
#include "sample.h"
#include <pthread.h>

#define THREADS 4
#define LOCKS 256

struct account {
    struct account *next;
    long id;
    long balance;
    long transactions;
};

static int size, bucket_count;
static struct account **buckets;
static pthread_mutex_t locks[LOCKS];
static pthread_barrier_t phase;

static void deposit(long id, long amount)
{
    size_t bucket = (uint32_t)id * 2654435761u % bucket_count;
    pthread_mutex_lock(&locks[bucket % LOCKS]);
    struct account *account = buckets[bucket];
    while (account && account->id != id)
        account = account->next;
    if (!account) {
        account = xmalloc(sizeof *account);
        *account = (struct account){.next = buckets[bucket], .id = id};
        buckets[bucket] = account;
    }
    account->balance += amount;
    account->transactions++;
    pthread_mutex_unlock(&locks[bucket % LOCKS]);
}

struct worker {
    pthread_t thread;
    int number;
    uint64_t checksum;
};

static void *work(void *argument)
{
    struct worker *worker = argument;
    uint64_t seed = 14 + worker->number;
    for (int id = worker->number; id < size; id += THREADS)
        deposit(id, 100);
    pthread_barrier_wait(&phase);

    for (int i = 0; i < size / THREADS; i++) {
        long id = next_random(&seed) % size;
        deposit(id, next_random(&seed) % 1000);
    }
    pthread_barrier_wait(&phase);

    uint64_t checksum = 0;
    for (int bucket = worker->number; bucket < bucket_count; bucket += THREADS)
        for (const struct account *account = buckets[bucket]; account; account = account->next)
            checksum += (uint64_t)account->id * account->balance + account->transactions;
    worker->checksum = checksum;
    return NULL;
}

int main(int argc, char **argv)
{
    size = size_argument(argc, argv, 2600000);
    bucket_count = size / 4 + 1;
    buckets = xmalloc(bucket_count * sizeof *buckets);
    for (int i = 0; i < bucket_count; i++)
        buckets[i] = NULL;
    for (int i = 0; i < LOCKS; i++)
        pthread_mutex_init(&locks[i], NULL);
    pthread_barrier_init(&phase, NULL, THREADS);

    struct worker workers[THREADS];
    for (int i = 0; i < THREADS; i++) {
        workers[i].number = i;
        if (pthread_create(&workers[i].thread, NULL, work, &workers[i]) != 0) {
            fputs("cannot start a thread\n", stderr);
            return 1;
        }
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(workers[i].thread, NULL);
        printf("thread %d: checksum %" PRIu64 "\n", i, workers[i].checksum);
    }
    return 0;
}
