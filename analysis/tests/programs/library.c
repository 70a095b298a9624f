/* What a library does that a closed program does not. Each structure has a size of its own. */
#include <stddef.h>
#include <stdlib.h>

#define KEEP __attribute__((noinline))

/* 40: pointers that only the library's caller follows, and one that is only ever cleared. */
struct watch { struct watch *next; void *data; void (*notify)(void *); long calls; void *reserved; };
static struct watch *watches;

void watch(void *data, void (*notify)(void *))
{
    struct watch *watch = malloc(sizeof *watch);
    *watch = (struct watch){watches, data, notify, 0, NULL};
    watches = watch;
}

void count_calls(void)
{
    for (struct watch *watch = watches; watch; watch = watch->next)
        watch->calls++;
}

/* 48 and 72: one intrusive list of two types, whose links are at different offsets. */
struct link { struct link *next, *previous; int is_timer; };
struct timer { double due; struct link link; char *name; long fired; };
struct stream { char *path; long read, written; struct link link; char *buffer; long size, used; };
static struct link *events;

#define OWNER(type, of) ((type *)((char *)(of) - offsetof(type, link)))

KEEP static void enlist(struct link *link, int is_timer)
{
    *link = (struct link){events, NULL, is_timer};
    if (events)
        events->previous = link;
    events = link;
}

void add_timer(double due, size_t letters)
{
    struct timer *timer = malloc(sizeof *timer);
    timer->due = due * 2, timer->name = calloc(1, letters), timer->fired = (int)letters;
    enlist(&timer->link, 1);
}

void add_stream(int size)
{
    struct stream *stream = malloc(sizeof *stream);
    stream->path = calloc(1, size), stream->buffer = calloc(1, size);
    stream->read = stream->written = stream->size = stream->used = size;
    enlist(&stream->link, 0);
}

KEEP static long fire(struct timer *timer) { return timer->fired++ + *timer->name + (long)timer->due; }
KEEP static long drain(struct stream *stream) { return stream->buffer[stream->used--] + *stream->path + stream->read++ + stream->written++; }

long poll_events(void)
{
    long sum = 0;
    for (struct link *link = events; link; link = link->next)
        sum += link->is_timer ? fire(OWNER(struct timer, link)) : drain(OWNER(struct stream, link));
    return sum;
}

/* 24 and 32: tagged objects from a constructor that is recursive with the collector. */
struct object { struct object *older; int tag; };
struct number { struct object header; double value; };
struct pair { struct object header; struct object *first, *rest; };
static struct object *heap;
static int debt;

struct object *cons(struct object *first, struct object *rest);

KEEP static void collect(void)
{
    debt = 0;
    for (struct object *object = heap; object; object = object->older)
        if (object->tag == 3)
            cons(((struct pair *)object)->first, ((struct pair *)object)->rest->older);
}

KEEP struct object *make(int tag, size_t bytes)
{
    if (++debt > 100)
        collect();
    struct object *object = malloc(bytes);
    object->older = heap, object->tag = tag;
    return heap = object;
}

KEEP struct object *cons(struct object *first, struct object *rest)
{
    struct pair *pair = (struct pair *)make(2, sizeof *pair);
    pair->first = first, pair->rest = rest;
    return &pair->header;
}

struct object *box(double value)
{
    struct number *number = (struct number *)make(1, sizeof *number);
    number->value = value * 2;
    return &number->header;
}
