// Fields at the top of the unsigned range of each width turn negative, and the reverse.
// expect: widened
#define FIELDS long byte; long word; long dword; int narrow; long below;
#include "case.h"

static void prepare(struct node *node, long i)
{
    node->byte = 255 - i % 200;
    node->word = 65535 - i;
    node->dword = 0xffffffff - i;
    node->narrow = i % 128;
    node->below = -(i % 128) - 1;
}

int main(void)
{
    build(prepare);
    for (int step = 0; step < 8; step++) {
        struct node *node = OPAQUE(nodes[5000 + step]);
        long negative = step < 7 ? -(1L << 8 * step) : INT64_MIN;
        node->byte = node->word = node->dword = negative;
        node->narrow -= 200 << step * 3;
        node->below = 128L << 8 * step % 56;
        unsigned long hash = 0;
        EACH(other)
            hash = mix(mix(mix(mix(mix(hash, other->byte), other->word), other->dword), other->narrow), other->below);
        printf("%lx\n", hash);
    }
}
