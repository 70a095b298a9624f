// Two sites feed one table, and their objects have no links to each other. So only the DS Graph can
// tell that they are one structure.
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 40000 };

struct item {
    struct item *same;
    long value;
    long weight;
};

static struct item *volatile table[COUNT];

#define MAKER(name, weight)                                     \
    __attribute__((noinline)) static struct item *name(long value) \
    {                                                           \
        struct item *item = malloc(sizeof *item);               \
        *item = (struct item){item, value, weight};             \
        return item;                                            \
    }
MAKER(make_even, 1)
MAKER(make_odd, 2)

int main(void)
{
    for (int i = 0; i < COUNT; i++)
        table[i] = i % 2 ? make_odd(i) : make_even(i);
    long sum = 0;
    for (int i = 0; i < COUNT; i++)
        sum += table[i]->same->value * table[i]->weight;
    printf("%ld\n", sum);
}
