/* Interns SIZE pairs in an open-addressing table of pointers that doubles as it fills. */
#include "sample.h"

struct pair {
    const struct pair *first, *second;
    uint32_t hash;
};

static const struct pair **slots;
static size_t capacity, count;

static void grow(void)
{
    const struct pair **old = slots;
    size_t old_capacity = capacity;
    capacity = capacity ? 2 * capacity : 64;
    slots = calloc(capacity, sizeof *slots);
    if (!slots)
        exit(1);
    for (size_t i = 0; i < old_capacity; i++) {
        if (!old[i])
            continue;
        size_t at = old[i]->hash & (capacity - 1);
        while (slots[at])
            at = (at + 1) & (capacity - 1);
        slots[at] = old[i];
    }
    free(old);
}

static const struct pair *intern(const struct pair *first, const struct pair *second)
{
    uint64_t mixed = (uint64_t)(first ? first->hash : 1) << 32 | (second ? second->hash : 2);
    mixed ^= mixed >> 29;
    uint32_t hash = next_random(&mixed);
    if (2 * count >= capacity)
        grow();
    size_t at = hash & (capacity - 1);
    for (; slots[at]; at = (at + 1) & (capacity - 1))
        if (slots[at]->first == first && slots[at]->second == second)
            return slots[at];
    struct pair *pair = xmalloc(sizeof *pair);
    *pair = (struct pair){first, second, hash};
    count++;
    return slots[at] = pair;
}

static const struct pair *random_tree(uint64_t *seed, uint32_t leaves)
{
    if (leaves < 2)
        return NULL;
    uint32_t left = 1 + next_random(seed) % (leaves - 1);
    const struct pair *first = random_tree(seed, left);
    return intern(first, random_tree(seed, leaves - left));
}

int main(int argc, char **argv)
{
    size_t size = size_argument(argc, argv, 3000000), trees = 0;
    uint64_t seed = 20, checksum = 0;
    for (; count < size; trees++)
        checksum = checksum * 31 + random_tree(&seed, 100)->hash;
    printf("%zu trees share %zu pairs in %zu slots, checksum %" PRIu64 "\n", trees, count, capacity, checksum);
    return 0;
}
