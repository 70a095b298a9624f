// A limit that is lowered to a little more than the program needs natively leaves room for any store.
// expect: wide
#define COUNT 600000
#include "limit.h"

int main(void)
{
    build(NULL);
    set_limit(RLIMIT_AS, COUNT * (sizeof(struct node) + 24) + 12 * MIB);
    for (int i = 0; i < 8; i++)
        nodes[5000]->unused[i] = 1L << 60;
    nodes[5000]->value = 1L << 60;
    report("end");
}
