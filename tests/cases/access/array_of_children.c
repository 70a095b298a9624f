// A walk over an array of children, of which only some ever hold a node outside the pool.
// expect: compressed
// emits: prefetcht0
// max-faults: 100
#include "witness.h"

enum { WAYS = 8, COUNT = 30000 };

struct cell {
    struct cell *children[WAYS];
    long weight;
};

static struct cell foreign[2] = {{.weight = 1000}, {.weight = 2000}};

static NOINLINE long weigh(const struct cell *cell, int ways)
{
    long weight = cell->weight;
    for (int i = 0; i < ways; i++)
        if (cell->children[i])
            weight += (i + 1) * weigh(cell->children[i], ways) % 1009;
    return weight;
}

int main(void)
{
    static struct cell *cells[COUNT];
    for (unsigned i = 0; i < COUNT; i++) {
        struct cell *cell = cells[i] = calloc(1, sizeof *cell);
        CHECK(cell);
        cell->weight = i % 100;
        if (i)
            cells[(i - 1) / WAYS]->children[(i - 1) * 3 % WAYS] = cell;
    }
    cells[COUNT - 1]->children[2] = &foreign[0];
    cells[COUNT - 2]->children[5] = &foreign[1];
    for (int round = 0; round < 3; round++)
        printf("%ld\n", weigh(cells[0], OPAQUE(WAYS - round)));
    witness(cells[COUNT / 2], "after the walks");
}
