// On a CPU with AVX an aligned move of 16 bytes is atomic, in each of its encodings, and libatomic
// relies on that. A reader must never see halves of two stores.
// flags: -latomic
// expect: widened
#define FIELDS long odd; _Alignas(16) long pairs[3][2]; long more[8];
#include "case.h"
#include <emmintrin.h>

enum { ROUNDS = 2000000 };

static NOINLINE void store(int way, long *pair, __m128i value)
{
    if (way == 0)
        __asm__ volatile("movaps %1, %0" : "=m"(*(__m128i *)pair) : "x"(value));
    else if (way == 1)
        __asm__ volatile("vmovdqa %1, %0" : "=m"(*(__m128i *)pair) : "x"(value));
    else
        __atomic_store_n((__int128 *)pair, (__int128)value, __ATOMIC_RELAXED);
}

static NOINLINE __m128i load(int way, long *pair)
{
    __m128i value;
    if (way == 0)
        __asm__ volatile("movdqa %1, %0" : "=x"(value) : "m"(*(__m128i *)pair));
    else if (way == 1)
        __asm__ volatile("vmovapd %1, %0" : "=x"(value) : "m"(*(__m128i *)pair));
    else
        value = (__m128i)__atomic_load_n((__int128 *)pair, __ATOMIC_RELAXED);
    return value;
}

static void *race(void *unused)
{
    long torn = 0;
    for (long i = 0; i < ROUNDS; i++) {
        int way = i / (ROUNDS / 3 + 1);
        store(way, nodes[5000]->pairs[way], _mm_set1_epi64x(i % 100));
        for (way = 0; way < 3; way++) {
            __m128i pair = load(way, nodes[5000]->pairs[way]);
            torn += pair[0] != pair[1];
        }
    }
    return (void *)torn;
}

static void prepare(struct node *node, long i)
{
    node->odd = i * 0x9e3779b97f4a7c15;
}

int main(void)
{
    REQUIRE(__builtin_cpu_supports("avx"));
    build(prepare);
    pthread_t other = start_thread(race, 0);
    long torn = (long)race(NULL);
    printf("%ld torn\n", torn + join_thread(other));
    report("end");
}
