// Loads that straddle a node's edges, as strlen's do. Only the node's own bytes are compared with the
// native run's, but where the neighbour is a node too, its bytes must be right.
// expect: compressed
#include "case.h"
#include <emmintrin.h>

int main(void)
{
    build(NULL);
    unsigned long hash = 0;
    for (int i = 1000; i < COUNT - 1000; i += 97) {
        struct node *node = nodes[i];
        node->unused[7] = i;
        char *end = OPAQUE((char *)(node + 1));
        __m128i after = _mm_loadu_si128((__m128i *)(end - 8)), before = _mm_loadu_si128((__m128i *)(OPAQUE((char *)node) - 8));
        unsigned long word = *(volatile unsigned long *)(end - 7);
        CHECK(before[1] == (long)nodes[i + 1]);
        hash = mix(mix(hash, after[0]), word << 8);
        if (end == (char *)nodes[i + 1]) {
            CHECK(after[1] == (long)nodes[i + 2] && word >> 56 == ((uintptr_t)nodes[i + 2] & 0xff));
            _mm_storeu_si128((__m128i *)(end - 8), _mm_add_epi64(after, _mm_set_epi64x(0, 1L << 40)));
        } else {
            node->unused[7] += 1L << 40;
        }
    }
    printf("%lx\n", hash);
    report("end");
}
