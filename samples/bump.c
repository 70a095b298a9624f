/* Cuts a trie of about SIZE nodes from the blocks of a bump allocator, and looks words up in it. */
#include "sample.h"

enum { BLOCK_BYTES = 16384, LETTERS = 6, LONGEST = 24 };

struct block {
    struct block *older;
    size_t used;
};

struct trie {
    struct trie *child, *sibling;
    long count;
    char letter;
};

static struct block *newest;
static int nodes;

static void *allocate(size_t size)
{
    if (!newest || newest->used + size > BLOCK_BYTES) {
        struct block *block = xmalloc(BLOCK_BYTES);
        *block = (struct block){newest, sizeof *block};
        newest = block;
    }
    newest->used += size;
    return (char *)newest + newest->used - size;
}

static struct trie *step(struct trie *node, char letter, int adds)
{
    struct trie *child = node->child;
    while (child && child->letter != letter)
        child = child->sibling;
    if (!child && adds) {
        child = allocate(sizeof *child);
        *child = (struct trie){NULL, node->child, 0, letter};
        node->child = child;
        nodes++;
    }
    return child;
}

static struct trie *follow_word(struct trie *node, uint64_t *seed, int adds)
{
    uint32_t length = 4 + next_random(seed) % (LONGEST - 4);
    for (uint32_t i = 0; i < length; i++) {
        char letter = (char)('a' + next_random(seed) % LETTERS);
        node = node ? step(node, letter, adds) : NULL;
    }
    return node;
}

static uint64_t weigh(const struct trie *node, int depth)
{
    uint64_t total = 0;
    for (; node; node = node->sibling)
        total += (uint64_t)node->count * depth + weigh(node->child, depth + 1);
    return total;
}

int main(int argc, char **argv)
{
    int size = size_argument(argc, argv, 5000000), words = 0;
    struct trie *root = allocate(sizeof *root);
    *root = (struct trie){0};
    uint64_t seed = 18;
    for (; nodes < size; words++)
        follow_word(root, &seed, 1)->count++;

    seed = 18;
    int repeated = 0;
    for (int i = 0; i < words; i++)
        repeated += follow_word(root, &seed, 0)->count > 1;
    printf("%d words, %d repeated, %" PRIu64 " letters\n", words, repeated, weigh(root->child, 1));

    while (newest) {
        struct block *block = newest;
        newest = block->older;
        free(block);
    }
    return 0;
}
