// Under `ulimit -v` of 512 MiB, reservations must leave the program the room that it had natively.
// address-space: 536870912
// expect: compressed
#include "case.h"

int main(void)
{
    build(NULL);
    char *large = OPAQUE((char *)malloc(300 << 20));
    CHECK(large);
    large[299 << 20] = 1;
    nodes[5000]->value = 1L << 40;
    report("with 300 MiB");
    free(large);
    CHECK(OPAQUE((char *)malloc(600 << 20)) == NULL);
    report("end");
}
