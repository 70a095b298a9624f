// A list that is linked anew in another order gets indices for its hops.
// expect: widened
// fields: 0:index:3
#include "case.h"

int main(void)
{
    build(NULL);
    report("in order");
    for (long i = 0; i < COUNT; i++)
        nodes[i * 7919 % COUNT]->next = i + 1 < COUNT ? nodes[(i + 1) * 7919 % COUNT] : NULL;
    report("scattered");
}
