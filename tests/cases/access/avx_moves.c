// Masked moves keep the pool compressed. Gathers, with an unmapped address in a lane that is masked
// off, expand it.
// expect: wide
// reason: instruction
#include "vector.h"

static NOINLINE __attribute__((target("avx2"))) void move(void)
{
    __m256i total = _mm256_setzero_si256();
    for (int i = 3; i < COUNT; i++) {
        __m256i *node = (__m256i *)nodes[i];
        _mm256_storeu_si256(node, _mm256_add_epi64(_mm256_loadu_si256(node), _mm256_set_epi64x(-i, 0, 1, 0)));
        if (i % 500 == 0) {
            __m256i mask = _mm256_set_epi64x(-1, 0, -1, i % 1000 ? -1 : 0);
            _mm256_maskstore_epi64((long long *)(node + 1), mask, _mm256_set1_epi64x(i));
        }
    }
    witness(nodes[5000], "after the moves");
    for (int i = 3; i < COUNT; i++) {
        if (i % 500 == 0) {
            __m256i mask = _mm256_set_epi64x(-1, 0, -1, i % 1000 ? -1 : 0);
            __m256i addresses = _mm256_set_epi64x((long)nodes[i], 0, (long)nodes[i - 1], (long)nodes[i - 3]);
            total = _mm256_add_epi64(total, _mm256_mask_i64gather_epi64(total, (long long *)8, addresses, mask, 1));
        }
    }
    printf("%llx %llx %llx %llx\n", total[0], total[1], total[2], total[3]);
}

int main(void)
{
    REQUIRE(__builtin_cpu_supports("avx2"));
    build(prepare);
    move();
    report_fields();
}
