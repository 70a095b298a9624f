// Small allocations fail cleanly when the address space runs out, and work again once some are freed.
// address-space: 536870912
// expect: wide
// reason: out-of-space
#define COUNT 400000
#include "case.h"

int main(void)
{
    build(NULL);
    report("before");
    static void *large[1024];
    int count = 0;
    while (count < 1024 && (large[count] = malloc(1 << 20)))
        count++;
    static char *small[COUNT / 2];
    int made = 0;
    errno = 0;
    while (made < COUNT / 2 && (small[made] = malloc(1000)))
        small[made++][0] = 1;
    CHECK(count < 1024 && (made == COUNT / 2 || errno == ENOMEM));
    while (count)
        free(large[--count]);
    nodes[COUNT - 1]->next = new_node(1L << 40);
    report("end");
}
