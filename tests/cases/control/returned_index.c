// Recursive functions that return nodes, null and a node outside the pool, while a timer's handler
// interrupts them, in their prologues too, and a field widens under them.
// expect: widened
// emits: cmp byte ptr fs:
#include "case.h"
#include <sys/time.h>

static struct node foreign = {.value = 50};
static volatile sig_atomic_t ticks;

static void tick(int signal)
{
    ticks += nodes[signal]->value >= 0;
}

static NOINLINE struct node *merge(struct node *a, struct node *b)
{
    struct node *head = NULL, **link = &head;
    while (a && b) {
        struct node *least = a->value <= b->value ? a : b;
        if (least == a)
            a = a->next;
        else
            b = b->next;
        *link = least;
        link = &least->next;
    }
    *link = a ? a : b;
    return head;
}

static NOINLINE struct node *skip(struct node *node, long count)
{
    if (!node || count == 0)
        return node;
    if (count == 1)
        return node->next;
    struct node *middle = skip(node, count / 2);
    if (!middle)
        return NULL;
    struct node *end = skip(middle, count - count / 2);
    if (end)
        end->unused[1] = middle->value % 7;
    return end;
}

static NOINLINE struct node *sort(struct node *head, long count)
{
    if (count == 1)
        return head;
    struct node *last = skip(head, count / 2 - 1), *rest = last->next;
    last->next = NULL;
    return merge(sort(head, count / 2), sort(rest, count - count / 2));
}

int main(void)
{
    build(NULL);
    nodes[COUNT - 1]->next = &foreign;
    signal(SIGALRM, tick);
    struct itimerval often = {{0, 300}, {0, 300}};
    CHECK(setitimer(ITIMER_REAL, &often, NULL) == 0);

    struct node *head = nodes[0];
    unsigned long hash = 0;
    for (long round = 0; round < 8; round++) {
        head = sort(head, COUNT + 1);
        for (long count = COUNT - 2; count < COUNT + 3; count++) {
            struct node *found = skip(head, count);
            hash = mix(hash, found ? found->value : -1);
        }
        for (struct node *node = head; node; node = node->next) {
            hash = mix(mix(hash, node->value), node->unused[1]);
            node->value = hash >> 20 & (round < 4 ? 0x3f : 0xfffff);
        }
    }
    struct itimerval never = {0};
    CHECK(setitimer(ITIMER_REAL, &never, NULL) == 0);
    printf("%lx\n", hash);
}
