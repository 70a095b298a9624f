/* The paper's example: one function builds lists A and B, and B is also written as bytes. */
#include <stdio.h>
#include <stdlib.h>

struct list { struct list *next; int data; };

__attribute__((noinline)) static struct list *make_list(int length)
{
    struct list *list = NULL;
    for (int i = 0; i < length; i++) {
        struct list *node = malloc(sizeof *node);
        node->next = list;
        node->data = i;
        list = node;
    }
    return list;
}

__attribute__((noinline)) static long sum(const struct list *list)
{
    long total = 0;
    for (; list; list = list->next)
        total += list->data;
    return total;
}

int main(int argc, char **argv)
{
    int length = argc > 1 ? atoi(argv[1]) : 1000;
    struct list *a = make_list(length), *b = make_list(length + 1);
    ((char *)b)[length % 4 | 8] = 'c';
    printf("%ld %ld\n", sum(a), sum(b));
    return 0;
}
