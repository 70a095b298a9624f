// A loop that has long run on emitted code stores a value that doesn't fit, and must go on from there.
// expect: widened
// max-faults: 100
#define FIELDS long visits; long total;
#include "case.h"

int main(void)
{
    build(NULL);
    long step = 0;
    for (int round = 0; round < 40; round++)
        EACH(node) {
            step++;
            node->visits++;
            node->value += step == 20L * COUNT + 777 ? 1L << 40 : 1;
            node->total = node->value + node->visits;
        }
    unsigned long hash = 0;
    EACH(node)
        hash = mix(mix(hash, node->visits), node->total);
    printf("%lx\n", hash);
    report("end");
}
