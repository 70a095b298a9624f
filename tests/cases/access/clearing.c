// One `rep stos` that usually clears an object, and sometimes does something else.
// expect: compressed
#include "case.h"

static NOINLINE unsigned long fill(long *to, long value, long count, int backwards)
{
    long *start = to;
    __asm__ volatile("test %3, %3; jz 1f; std; 1: rep stosq; cld" : "+D"(to), "+c"(count) : "a"(value), "r"(backwards) : "memory", "cc");
    return mix(to - start, count);
}

int main(void)
{
    build(NULL);
    unsigned long hash = 0;
    for (int i = 0; i < COUNT; i++) {
        long *words = nodes[i]->unused;
        for (int word = 0; word < 8; word++)
            words[word] = 1 + word;
        hash = mix(hash, fill(words + 3, i % 7 == 6, i % 11 == 10 ? 2 : 4, i % 13 == 12));
        hash = mix_bytes(hash, words, sizeof nodes[i]->unused);
    }
    printf("%lx\n", hash);
}
