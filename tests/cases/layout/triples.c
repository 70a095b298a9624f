// Fields of 3 bytes keep their neighbours: in an array, at a record's end, and while the flags are live.
// expect: compressed
// fields: 0:hop:1 16:index:3 24:index:3 32:index:3 40:narrow:3 44:narrow:3
// emits: bswap
// max-faults: 200
#define FIELDS struct node *links[3]; unsigned low, last;
#include "case.h"

static void prepare(struct node *node, long i)
{
    for (int link = 0; link < 3; link++)
        node->links[link] = (i + link) % 5 ? nodes[i * (link + 1) / 4] : NULL;
    node->low = i % 2 ? 0xffffff - i : i;
    node->last = i % 3 ? 0x10000 + i * 251 : 0xffffff;
}

/* Each load lies between a comparison and the instruction that reads its flags. */
static NOINLINE struct node *pick(struct node *node, long key)
{
    struct node *first, *second;
    unsigned last;
    __asm__("cmp %[key], 8(%[node])\n mov 16(%[node]), %[first]\n mov 24(%[node]), %[second]\n"
            "mov 44(%[node]), %[last]\n cmovl %[second], %[first]\n adc %[last], 8(%[node])\n sub %[last], 8(%[node])"
            : [first] "=&r"(first), [second] "=&r"(second), [last] "=&r"(last)
            : [node] "r"(node), [key] "r"(key)
            : "cc", "memory");
    return first;
}

static unsigned long shuffle(long round)
{
    unsigned long hash = 0;
    EACH(node) {
        struct node *picked = pick(node, 50), *other = node->links[OPAQUE(node->value % 3)];
        node->links[OPAQUE((node->value + round) % 3)] = picked;
        if (node->links[2])
            node->links[2]->links[0] = other;
        node->low = (node->low + node->last) & 0xffffff;
        node->last ^= node->low >> 4;
        hash = mix(mix(hash, other ? other->low : 1), picked ? picked->last : 2);
        hash = mix_bytes(hash, &node->low, 8);
    }
    return hash;
}

int main(void)
{
    build(prepare);
    for (long round = 0; round < 20; round++)
        printf("%lx\n", shuffle(round));
    report("end");
}
