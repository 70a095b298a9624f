/* utlist's singly linked, doubly linked and circular lists, each sorted. */
#include <stdio.h>
#include <stdlib.h>
#include <utlist.h>

struct single { long key; struct single *next; };
struct twofold { struct twofold *prev, *next; int key; };
struct ring { int key; double weight; struct ring *next, *prev; };

#define BY_KEY(a, b) ((a)->key < (b)->key ? -1 : (a)->key > (b)->key)

int main(int argc, char **argv)
{
    struct single *singles = NULL, *single;
    struct twofold *twofolds = NULL, *twofold;
    struct ring *rings = NULL, *ring;
    for (int i = 0; i < argc * 100; i++) {
        single = malloc(sizeof *single);
        single->key = rand();
        LL_APPEND(singles, single);
        twofold = malloc(sizeof *twofold);
        twofold->key = rand();
        DL_APPEND(twofolds, twofold);
        ring = malloc(sizeof *ring);
        ring->key = rand();
        ring->weight = i * 0.5;
        CDL_PREPEND(rings, ring);
    }
    LL_SORT(singles, BY_KEY);
    DL_SORT(twofolds, BY_KEY);
    CDL_SORT(rings, BY_KEY);
    LL_FOREACH(singles, single) printf("%s %ld\n", argv[0], single->key);
    DL_FOREACH(twofolds, twofold) printf("%d\n", twofold->key);
    CDL_FOREACH(rings, ring) printf("%d %f\n", ring->key, ring->weight);
    return 0;
}
