// 100 MB that won't compress is freed at one site, and as much is then allocated at another.
// expect: compressed
// peak: native
#include "witness.h"

struct small {
    struct small *next;
    unsigned long noise[2], unused;
};

struct large {
    struct large *next;
    unsigned long noise[7];
};

int main(void)
{
    unsigned long noise = 1, total = 0;
    struct small *small = NULL;
    for (int i = 0; i < 2200000; i++) {
        struct small *node = calloc(1, sizeof *node);
        node->next = small;
        for (int word = 0; word < 2; word++)
            node->noise[word] = noise = noise * 6364136223846793005 + 1;
        small = node;
    }
    witness(small, "the first 100 MB");
    for (struct small *next; small; small = next) {
        total += small->noise[0] ^ small->noise[1];
        next = small->next;
        free(small);
    }
    struct large *large = NULL;
    for (int i = 0; i < 1300000; i++) {
        struct large *node = malloc(sizeof *node);
        node->next = large;
        for (int word = 0; word < 7; word++)
            node->noise[word] = noise = noise * 6364136223846793005 + 1;
        large = node;
    }
    for (large = OPAQUE(large); large; large = large->next)
        total += large->noise[0] ^ large->noise[6];
    printf("%lx\n", total);
}
