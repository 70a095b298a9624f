/* A cache of SIZE entries that evicts the least recently used: a chained table and a doubly linked list. */
#include "sample.h"

struct entry {
    struct entry *chain, *newer, *older;
    uint64_t key;
    size_t bytes;
    int hits;
};

static struct entry **buckets, *newest, *oldest;
static size_t bucket_count;

static struct entry **bucket(uint64_t key) { return &buckets[(key * 0x9e3779b97f4a7c15u >> 32) % bucket_count]; }

static void unlink_entry(struct entry *entry)
{
    *(entry->newer ? &entry->newer->older : &newest) = entry->older;
    *(entry->older ? &entry->older->newer : &oldest) = entry->newer;
}

static void make_newest(struct entry *entry)
{
    entry->newer = NULL;
    entry->older = newest;
    *(newest ? &newest->newer : &oldest) = entry;
    newest = entry;
}

static size_t evict(void)
{
    struct entry *entry = oldest, **link = bucket(entry->key);
    while (*link != entry)
        link = &(*link)->chain;
    *link = entry->chain;
    unlink_entry(entry);
    size_t bytes = entry->bytes;
    free(entry);
    return bytes;
}

int main(int argc, char **argv)
{
    uint64_t capacity = size_argument(argc, argv, 1800000), seed = 17, held = 0, hits = 0, evicted = 0;
    bucket_count = capacity / 2 + 1;
    buckets = xmalloc(bucket_count * sizeof(struct entry *));
    for (size_t i = 0; i < bucket_count; i++)
        buckets[i] = NULL;
    for (uint64_t request = 0; request < 3 * capacity; request++) {
        /* Small keys are asked for more often. */
        uint64_t range = 1 + next_random(&seed) % (4 * capacity), key = next_random(&seed) % range;
        struct entry *entry = *bucket(key);
        while (entry && entry->key != key)
            entry = entry->chain;
        if (entry) {
            unlink_entry(entry);
            hits += ++entry->hits;
        } else {
            if (++held > capacity)
                evicted += evict();
            entry = xmalloc(sizeof *entry);
            *entry = (struct entry){.chain = *bucket(key), .key = key, .bytes = 64 + key % 4000};
            *bucket(key) = entry;
        }
        make_newest(entry);
    }
    printf("hit score %" PRIu64 ", %" PRIu64 " bytes evicted\n", hits, evicted);
    return 0;
}
