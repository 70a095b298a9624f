// Slabs that are small and mostly zeros are found to have cells, though any three of them show too little.
// cells: 56
#include "witness.h"

enum { CELLS = 40, SLABS = 2000 };

struct cell {
    struct cell *next;
    long value, unused[5];
};

int main(void)
{
    struct cell *head = NULL;
    for (long slab = 0; slab < SLABS; slab++) {
        struct cell *cells = OPAQUE(malloc(CELLS * sizeof *cells));
        CHECK(cells);
        for (int i = 0; i < CELLS; i++) {
            *OPAQUE(&cells[i]) = (struct cell){.next = head, .value = 1 + (slab + i) % 100};
            head = &cells[i];
        }
    }
    witness(head, "after build");
    long sum = 0;
    for (struct cell *cell = head; cell; cell = cell->next)
        sum += cell->value + cell->unused[4];
    printf("%ld\n", sum);
}
