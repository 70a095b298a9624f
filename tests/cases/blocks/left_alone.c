// Blocks without cells are left alone, each with its reason, and still grow.
// left: buffer text floating-point hashed numbers unfilled
// cells: 88
#include "cells.h"

enum { WORDS = 100000 };

static unsigned long hash;

/* Each use is a site. */
#define EXAMINE(fill_)                                           \
    do {                                                         \
        uint64_t *words = malloc(OPAQUE((size_t)8 * WORDS));     \
        fill_;                                                   \
        CHECK(words = realloc(words, 32 * WORDS));               \
        for (long i = 0; i < WORDS; i += 1000)                   \
            hash = mix(hash, words[i]);                          \
        free(words);                                             \
    } while (0)
#define EACH_WORD(value) for (long i = 0; i < WORDS; i++) words[i] = OPAQUE((uint64_t)(value))

static uint64_t bits_of(double real)
{
    uint64_t bits;
    memcpy(&bits, &real, 8);
    return bits;
}

int main(void)
{
    int zeros = open("/dev/zero", O_RDONLY);
    EXAMINE(CHECK(read(zeros, words, 8 * WORDS) == 8 * WORDS));
    EXAMINE(EACH_WORD(0x6162636465666768 + i % 16));
    EXAMINE(EACH_WORD(bits_of(1.0 / (i + 1))));
    EXAMINE(EACH_WORD(mix(mix(i + 1, 0), 0)));
    EXAMINE(EACH_WORD(i % 50000));
    EXAMINE(memset(words, 0, OPAQUE((size_t)8 * WORDS)));
    printf("%lx\n", hash);
    report("cells", build());
}
