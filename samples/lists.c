/* Deals SIZE items round-robin into many lists, then sums, filters and reverses each one. */
#include "sample.h"

#define LISTS 200

struct item {
    struct item *next;
    int value;
};

struct list {
    struct item *head, *tail;
};

static void append(struct list *list, int value)
{
    struct item *item = xmalloc(sizeof *item);
    item->next = NULL;
    item->value = value;
    if (list->tail)
        list->tail->next = item;
    else
        list->head = item;
    list->tail = item;
}

static uint64_t sum(const struct list *list)
{
    uint64_t total = 0;
    for (const struct item *item = list->head; item; item = item->next)
        total += item->value;
    return total;
}

static void reverse(struct list *list)
{
    struct item *done = NULL, *item = list->head;
    list->tail = item;
    while (item) {
        struct item *next = item->next;
        item->next = done;
        done = item;
        item = next;
    }
    list->head = done;
}

static int remove_multiples(struct list *list, int divisor)
{
    int removed = 0;
    list->tail = NULL;
    for (struct item **link = &list->head; *link;) {
        struct item *item = *link;
        if (item->value % divisor == 0) {
            *link = item->next;
            free(item);
            removed++;
        } else {
            list->tail = item;
            link = &item->next;
        }
    }
    return removed;
}

int main(int argc, char **argv)
{
    int size = size_argument(argc, argv, 4000000);
    static struct list lists[LISTS];
    uint64_t seed = 2;

    for (int i = 0; i < size; i++)
        append(&lists[i % LISTS], next_random(&seed) % 1000000);

    for (int round = 0; round < 2; round++) {
        uint64_t checksum = 0;
        int removed = 0;
        for (int i = 0; i < LISTS; i++) {
            checksum = checksum * 31 + sum(&lists[i]);
            removed += remove_multiples(&lists[i], 17 + round);
            reverse(&lists[i]);
            checksum += sum(&lists[i]);
        }
        printf("round %d: checksum %" PRIu64 ", %d removed\n", round, checksum, removed);
    }
    return 0;
}
