/* Puts SIZE keys in a chained hash table that doubles as it fills, then looks up and deletes keys. */
#include "sample.h"

struct entry {
    struct entry *next;
    uint32_t key;
    long value;
};

struct table {
    struct entry **buckets;
    size_t capacity, count;
};

static size_t bucket_of(const struct table *table, uint32_t key)
{
    key *= 2654435761u;
    return (key ^ key >> 15) & (table->capacity - 1);
}

static void resize(struct table *table, size_t capacity)
{
    struct table old = *table;
    table->capacity = capacity;
    table->buckets = xmalloc(capacity * sizeof *table->buckets);
    for (size_t i = 0; i < capacity; i++)
        table->buckets[i] = NULL;
    for (size_t i = 0; i < old.capacity; i++) {
        for (struct entry *entry = old.buckets[i], *next; entry; entry = next) {
            size_t bucket = bucket_of(table, entry->key);
            next = entry->next;
            entry->next = table->buckets[bucket];
            table->buckets[bucket] = entry;
        }
    }
    free(old.buckets);
}

static struct entry *get(const struct table *table, uint32_t key)
{
    struct entry *entry = table->buckets[bucket_of(table, key)];
    while (entry && entry->key != key)
        entry = entry->next;
    return entry;
}

static void put(struct table *table, uint32_t key, long value)
{
    struct entry *entry = get(table, key);
    if (!entry) {
        if (table->count >= 4 * table->capacity)
            resize(table, 2 * table->capacity);
        size_t bucket = bucket_of(table, key);
        entry = xmalloc(sizeof *entry);
        entry->key = key;
        entry->next = table->buckets[bucket];
        table->buckets[bucket] = entry;
        table->count++;
    }
    entry->value = value;
}

static void erase(struct table *table, uint32_t key)
{
    for (struct entry **link = &table->buckets[bucket_of(table, key)]; *link; link = &(*link)->next) {
        struct entry *entry = *link;
        if (entry->key == key) {
            *link = entry->next;
            free(entry);
            table->count--;
            return;
        }
    }
}

int main(int argc, char **argv)
{
    int size = size_argument(argc, argv, 3500000);
    struct table table = {0};
    resize(&table, 64);

    uint64_t seed = 4;
    for (int i = 0; i < size; i++)
        put(&table, next_random(&seed), i);
    printf("%zu entries in %zu buckets\n", table.count, table.capacity);

    uint64_t total = 0;
    seed = 4;
    for (int i = 0; i < size; i++) {
        uint32_t key = next_random(&seed);
        struct entry *entry = get(&table, key + (i % 4 == 0));
        if (entry)
            total += entry->value;
        if (i % 8 == 1)
            erase(&table, key);
    }
    printf("values total %" PRIu64 ", %zu entries left\n", total, table.count);
    return 0;
}
