// expect: compressed
#include "vector.h"

int main(void)
{
    build(prepare);
    for (int i = 1; i + 1 < COUNT; i++) {
        __m128i *node = (__m128i *)nodes[i], *previous = (__m128i *)nodes[i - 1];
        _mm_store_si128(node, _mm_add_epi64(_mm_load_si128(node), _mm_set_epi64x(i == 9000 ? 1L << 45 : 1, 0)));
        if (i % 3 == 0)
            _mm_store_si128(node + 1, _mm_load_si128(previous + 1));
        if (i % 1000 == 999)
            _mm_storeu_si128((__m128i *)((char *)node + 29), _mm_loadu_si128((__m128i *)((char *)previous + 43)));
        BARRIER();
    }
    report_fields();
}
