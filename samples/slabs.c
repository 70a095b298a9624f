/* Runs a queue of SIZE events as a pairing heap, whose nodes come from slabs with a free list. */
#include "sample.h"

enum { SLAB_EVENTS = 200 };

struct event {
    struct event *child, *sibling;
    const char *kind;
    long time;
    int repeats;
};

static const char *const kinds[] = {"arrival", "service", "departure"};
static struct event *unused;

static void release(struct event *event)
{
    event->sibling = unused;
    unused = event;
}

static struct event *new_event(long time, int repeats)
{
    if (!unused) {
        struct event *slab = xmalloc(SLAB_EVENTS * sizeof *slab);
        for (int i = SLAB_EVENTS - 1; i >= 0; i--)
            release(&slab[i]);
    }
    struct event *event = unused;
    unused = event->sibling;
    *event = (struct event){NULL, NULL, kinds[time % 3], time, repeats};
    return event;
}

static struct event *meld(struct event *first, struct event *second)
{
    if (!first || !second)
        return first ? first : second;
    struct event *earlier = second->time < first->time ? second : first;
    struct event *later = earlier == first ? second : first;
    later->sibling = earlier->child;
    earlier->child = later;
    return earlier;
}

static struct event *meld_all(struct event *list)
{
    struct event *pairs = NULL, *root = NULL;
    while (list) {
        struct event *first = list, *second = first->sibling;
        list = second ? second->sibling : NULL;
        struct event *pair = meld(first, second);
        pair->sibling = pairs;
        pairs = pair;
    }
    while (pairs) {
        struct event *pair = pairs;
        pairs = pair->sibling;
        pair->sibling = NULL;
        root = meld(root, pair);
    }
    return root;
}

int main(int argc, char **argv)
{
    int size = size_argument(argc, argv, 3000000);
    struct event *queue = NULL;
    uint64_t seed = 19, checksum = 0;
    for (int i = 0; i < size; i++)
        queue = meld(queue, new_event(next_random(&seed) % 500000000, i % 3));

    for (int i = 0; i < size / 6 && queue; i++) {
        struct event *event = queue;
        queue = meld_all(event->child);
        checksum = checksum * 31 + event->time + event->kind[0];
        if (event->repeats > 0)
            queue = meld(queue, new_event(event->time + next_random(&seed) % 100000000, event->repeats - 1));
        release(event);
    }
    printf("checksum %" PRIu64 ", next at %ld\n", checksum, queue ? queue->time : -1);
    return 0;
}
