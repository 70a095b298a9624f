// Masked-off bytes must be neither written nor checked for fit. The scatters expand the pool.
// expect: wide
// reason: instruction
#include "vector.h"

static NOINLINE __attribute__((target("avx512f,avx512bw"))) void move(void)
{
    __m512i total = _mm512_setzero_si512();
    for (int i = 8; i < COUNT; i++) {
        __m512i fields = _mm512_loadu_si512(nodes[i]);
        total = _mm512_mask_add_epi64(total, 0xfa, total, fields);
        _mm512_storeu_si512(nodes[i], _mm512_mask_add_epi64(fields, 0x0a, fields, _mm512_set1_epi64(nodes[i - 1]->pair[0])));
        if (i % 500 == 0) {
            _mm512_mask_storeu_epi8(nodes[i - 1], mix(i, i) << 24, _mm512_set1_epi8(0xa5));
            _mm512_mask_compressstoreu_epi64(&nodes[i - 2]->constant, 0x92, total);
        }
    }
    witness(nodes[5000], "after the moves");
    for (int i = 8; i < COUNT; i++) {
        if (i % 500 == 0) {
            _mm512_mask_i64scatter_epi64((void *)8, 0x5b, _mm512_loadu_si512(&nodes[i - 8]), _mm512_set1_epi64(i), 1);
        }
    }
    printf("%llx\n", _mm512_reduce_add_epi64(total));
}

int main(void)
{
    REQUIRE(__builtin_cpu_supports("avx512bw"));
    build(prepare);
    move();
    report_fields();
}
