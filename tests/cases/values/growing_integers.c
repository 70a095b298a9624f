// Each power of two and its neighbours, reached by a store and by an addition in memory.
// expect: widened
#define FIELDS unsigned long stored; unsigned long added; unsigned half; unsigned short quarter;
#include "case.h"

int main(void)
{
    build(NULL);
    for (int bit = 0; bit < 64; bit++)
        for (int delta = -1; delta <= 1; delta++) {
            struct node *node = OPAQUE(nodes[bit * 3 + delta + 5000]);
            node->stored = node->half = node->quarter = 1;
            BARRIER();
            node->stored = (1UL << bit) + delta;
            node->half = (1UL << bit) + delta;
            node->quarter = (1UL << bit) + delta;
            __asm__ volatile("addq %1, %0" : "+m"(nodes[9000]->added) : "r"(bit ? (1UL << bit) / 3 : 1) : "cc");
            BARRIER();
            printf("%lx %x %x %lx\n", node->stored, node->half, node->quarter, nodes[9000]->added);
        }
    unsigned long hash = 0;
    EACH(node)
        hash = mix(hash, node->stored + node->half + node->quarter + node->added);
    printf("%lx\n", hash);
}
