// libc's memset on every length and value that fits in a node, which is one masked store with AVX-512.
// expect: compressed
// max-slow-accesses: 8000
#define FIELDS struct node *links[3]; long numbers[3];
#include "case.h"

static void prepare(struct node *node, long i)
{
    for (int word = 0; word < 3; word++) {
        node->links[word] = nodes[i / (word + 2)];
        node->numbers[word] = i % 50 + word;
    }
}

int main(void)
{
    build(prepare);
    unsigned long hash = 0;
    for (long i = 0; i < COUNT; i++) {
        struct node *node = nodes[i];
        memset(node->links, 0, OPAQUE(8 * (i % 7)));
        if (i % 16 == 3)
            memset(node->numbers, OPAQUE(i % 32 / 16), OPAQUE(i / 32 % 18));
        for (int word = 0; word < 3; word++) {
            struct node *link = node->links[word];
            hash = mix(mix(hash, link ? link->value : -1), node->numbers[word]);
        }
    }
    printf("%lx\n", hash);
    report("at the end");
}
