// Every length and offset, across fields of different encodings.
// flags: -fno-builtin
// expect: compressed
#define FIELDS long words[9];
#include "case.h"

static void prepare(struct node *node, long i)
{
    node->words[0] = i;
    node->words[2] = -i % 100;
    node->words[3] = 77;
    node->words[5] = mix(i, i);
}

int main(void)
{
    build(prepare);
    unsigned long hash = 0;
    for (int i = 0; i + 3 < COUNT; i += 3) {
        struct node copy;
        memcpy(&copy, nodes[i], sizeof copy);
        CHECK(copy.next == nodes[i + 1] && memcmp(&copy, nodes[i], sizeof copy) == 0);
        memset(nodes[i], 0, sizeof copy);
        memcpy(nodes[i], &copy, sizeof copy);

        size_t length = i % 65, offset = i % 7;
        char *a = (char *)nodes[i]->words, *b = (char *)nodes[i + 1]->words, *c = (char *)nodes[i + 2]->words;
        hash = mix(hash, (memcmp(a, b, length) < 0) + 2 * (memchr(a, 77, length) != NULL));
        memcpy(a + offset, b, length);
        memmove(b + offset, b + 3, length);
        memset(c + offset, i, length);
    }
    EACH(node)
        hash = mix_bytes(hash, node->words, sizeof node->words);
    printf("%lx\n", hash);
    report("end");
}
