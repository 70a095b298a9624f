/* Builds reduced binary decision diagrams of random formulas until they have SIZE nodes between them. */
#include "sample.h"

enum { VARIABLES = 40, MEMO_SLOTS = 1 << 14, TERMS = 9 };

struct node {
    struct node *low, *high, *chain;
    int variable;
    int visited;
};

struct memo {
    const struct node *first, *second;
    struct node *result;
};

static struct node **buckets, *zero, *one;
static struct memo memos[MEMO_SLOTS];
static size_t bucket_count, nodes;

static size_t mix(const struct node *first, const struct node *second)
{
    return ((uintptr_t)first * 0x9e3779b97f4a7c15u + (uintptr_t)second * 0xc2b2ae3d27d4eb4fu) >> 32;
}

static struct node *new_node(int variable, struct node *low, struct node *high, struct node *chain)
{
    struct node *node = xmalloc(sizeof *node);
    *node = (struct node){low, high, chain, variable, 0};
    nodes++;
    return node;
}

static struct node *unique(int variable, struct node *low, struct node *high)
{
    if (low == high)
        return low;
    struct node **bucket = &buckets[(mix(low, high) + variable) % bucket_count];
    for (struct node *node = *bucket; node; node = node->chain)
        if (node->low == low && node->high == high && node->variable == variable)
            return node;
    return *bucket = new_node(variable, low, high, *bucket);
}

static struct node *exclusive_or(struct node *first, struct node *second)
{
    if (first == second)
        return zero;
    if (first == zero || second == zero)
        return first == zero ? second : first;
    struct memo *memo = &memos[mix(first, second) % MEMO_SLOTS];
    if (memo->first == first && memo->second == second)
        return memo->result;
    int top = first->variable < second->variable ? first->variable : second->variable;
    int cuts_first = first->variable == top, cuts_second = second->variable == top;
    struct node *low = exclusive_or(cuts_first ? first->low : first, cuts_second ? second->low : second);
    struct node *high = exclusive_or(cuts_first ? first->high : first, cuts_second ? second->high : second);
    *memo = (struct memo){first, second, unique(top, low, high)};
    return memo->result;
}

static struct node *random_product(uint64_t *seed)
{
    struct node *product = one;
    for (int variable = VARIABLES - 1; variable >= 0; variable--) {
        uint32_t choice = next_random(seed) % 16;
        if (choice < 2)
            product = unique(variable, choice ? zero : product, choice ? product : zero);
    }
    return product;
}

static uint64_t size_of(struct node *node, int visit)
{
    if (node->variable == VARIABLES || node->visited == visit)
        return 0;
    node->visited = visit;
    return 1 + size_of(node->low, visit) + size_of(node->high, visit);
}

int main(int argc, char **argv)
{
    size_t wanted = size_argument(argc, argv, 2400000);
    bucket_count = wanted / 2 + 1;
    buckets = xmalloc(bucket_count * sizeof(struct node *));
    for (size_t i = 0; i < bucket_count; i++)
        buckets[i] = NULL;
    zero = new_node(VARIABLES, NULL, NULL, NULL);
    one = new_node(VARIABLES, NULL, NULL, NULL);
    uint64_t seed = 23, sizes = 0;
    int formulas = 0;
    while (nodes < wanted) {
        struct node *formula = zero;
        for (int term = 0; term < TERMS; term++)
            formula = exclusive_or(formula, random_product(&seed));
        sizes += size_of(formula, ++formulas);
    }
    printf("%d formulas of %" PRIu64 " nodes in all\n", formulas, sizes);
    return 0;
}
