// Arrays grow by one element at a time. Some stop at each size, and would keep its pool resident.
// expect: compressed
// peak: native
#define COUNT 300000
#include "case.h"

enum { ARRAYS = 30000, ROUNDS = 100 };
static unsigned long *arrays[ARRAYS];
static int lengths[ARRAYS];

int main(void)
{
    build(NULL);
    unsigned long hash = 1;
    for (int round = 0; round < ROUNDS; round++)
        for (int i = 0; i < ARRAYS; i++)
            if (round <= i * 37 % ROUNDS) {
                CHECK(arrays[i] = realloc(arrays[i], ++lengths[i] * sizeof **arrays));
                arrays[i][round] = hash = mix(hash, i);
            }
    for (int i = 0; i < ARRAYS; i++)
        for (int k = 0; k < lengths[i]; k++)
            hash = mix(hash, arrays[i][k]);
    printf("%lx\n", hash);
    report("end");
}
