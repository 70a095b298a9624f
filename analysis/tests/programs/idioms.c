/* One structure for each way of reaching nodes that the analysis must follow. Each has a size of
   its own, by which the test finds it. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define KEEP __attribute__((noinline))

/* 24: a pointer to a link, passed down a recursion. */
struct tree { long key; struct tree *left, *right; };

KEEP void insert(struct tree **link, long key)
{
    if (!*link) {
        *link = calloc(1, sizeof **link);
        (*link)->key = key;
    } else {
        insert(key < (*link)->key ? &(*link)->left : &(*link)->right, key);
        putchar('.');
    }
}

/* 32: an allocator behind a function pointer and two wrappers, and two sites for one list. */
struct chain { long a, b, c; struct chain *next; };
struct allocator { void *(*get)(size_t); };
struct allocator standard = {malloc};
struct chain *chains;

KEEP void *checked(struct allocator *allocator, size_t size)
{
    void *block = allocator->get(size);
    if (!block)
        abort();
    return block;
}

KEEP void *allocate(size_t size) { return checked(&standard, size); }

KEEP void push_one(void)
{
    struct chain *chain = allocate(sizeof *chain);
    chain->next = chains;
    chains = chain;
}

KEEP void push_after(long a)
{
    struct chain *chain = allocate(sizeof *chain);
    chain->a = a;
    chain->next = chains->next;
    chains->next = chain;
}

/* 40: an intrusive list, with a head on the stack. */
struct link { struct link *next, *previous; };
struct task { long id; struct link link; double share; struct chain *chain; };

KEEP void attach(struct link *head, struct link *link)
{
    link->next = head->next;
    link->previous = head;
    head->next->previous = link;
    head->next = link;
}

/* 48: a field that only a callback, reached through a table, shows to be a pointer. */
struct box { long weights[5]; struct tree *tree; };
struct tree *forest;

KEEP void plant(struct box *box) { box->tree = forest; }
KEEP void weigh(struct box *box) { box->weights[rand() % 5]++; }
void (*const actions[])(struct box *) = {plant, weigh};

int main(int argc, char **argv)
{
    struct link tasks = {&tasks, &tasks};
    for (int i = 0; i < argc * 10; i++) {
        insert(&forest, rand());
        push_one();
        push_after(i);
        struct task *task = malloc(sizeof *task);
        task->id = i;
        task->share = rand() / 7.0;
        task->chain = chains;
        attach(&tasks, &task->link);
        actions[rand() % 2](malloc(sizeof(struct box)));
    }
    for (struct link *link = tasks.next; link != &tasks; link = link->next)
        printf("%f\n", ((struct task *)((char *)link - 8))->share * 2);

    /* 56 goes to the kernel, and 64 to a function that has no model. */
    long *message = malloc(56), *secret = malloc(64);
    *message = *secret = argc;
    return (int)write(1, message, 8) + getlogin_r((char *)secret, 64) + !argv;
}
