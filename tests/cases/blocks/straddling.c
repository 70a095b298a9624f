// Cells lie across pages and chunks, and accesses of every width lie across cells.
// cells: 88
#include "cells.h"
#include <immintrin.h>

int main(void)
{
    struct cell *cells = build();
    unsigned long hash = 0;
    for (long i = 1; i < COUNT; i += i % 4096 < 2 || i % 4096 > 4090 ? 1 : 5) {
        /* From the end of one cell's last word into the low half of the next cell's link, and back. */
        char *seam = OPAQUE((char *)&cells[i]);
        uint64_t across;
        memcpy(&across, seam - 4, 8);
        hash = mix(hash, (uint32_t)across + ((uint32_t)(across >> 32) == (uint32_t)(uintptr_t)cells[i].link));
        __m128i pair = _mm_loadu_si128((__m128i *)(seam - 8));
        _mm_storeu_si128((__m128i *)OPAQUE(seam - 8), _mm_add_epi64(pair, _mm_set_epi64x(0, i % 5)));
    }
    printf("%lx\n", hash);
    report("after", cells);
    witness(&cells[COUNT / 2], "at the end");
}
