// A bump allocator serves one kind of node until its site has a pool, and then every kind.
// expect: any-pool
// cells: 48
#include "cells.h"

struct node {
    struct node *next;
    long words;
    long payload[];
};

static NOINLINE void *bump(size_t size)
{
    static char *next, *end;
    if ((size_t)(end - next) < size) {
        next = malloc(4800);
        end = next + 4800;
    }
    next += size;
    return next - size;
}

int main(void)
{
    struct node *list = NULL;
    for (long i = 0; i < 60000; i++) {
        long words = i < 30000 ? 4 : i * 7 % 9;
        struct node *node = bump(sizeof *node + 8 * words);
        *node = (struct node){list, words};
        for (long word = 0; word < words; word++)
            node->payload[word] = i < 30000 ? word : (long)mix(i, word) >> (i % 60);
        list = OPAQUE(node);
        if (i == 29000)
            witness(list, "before the other kinds");
    }
    unsigned long hash = 0;
    for (; list; list = list->next)
        for (long word = 0; word < list->words; word++)
            hash = mix(hash, list->payload[word]);
    printf("%lx\n", hash);
}
