// Pointers to a node's fields: a link that is followed by its address, and a walk over an array
// that ends just past its object.
// expect: compressed
#include "witness.h"

struct node {
    long key;
    struct node *next;
    long counts[6];
};

enum { COUNT = 20000 };
static struct node *head;

static NOINLINE long drop_multiples(long divisor)
{
    long dropped = 0;
    for (struct node **link = &head; *link;) {
        if ((*link)->key % divisor == 0) {
            *link = (*link)->next;
            dropped++;
        } else {
            link = &(*link)->next;
        }
    }
    return dropped;
}

static NOINLINE long add_up(long step)
{
    long sum = 0;
    for (struct node *node = head; node; node = node->next)
        for (long *count = node->counts; count < node->counts + 6; count += step)
            sum = sum * 3 % 1000003 + (*count)++;
    return sum;
}

int main(void)
{
    for (long i = 0; i < COUNT; i++) {
        struct node *node = calloc(1, sizeof *node);
        CHECK(node);
        *node = (struct node){i, head, {1, i % 5, 0, i % 300, 2, i % 70000}};
        head = node;
    }
    for (long divisor = 13; divisor > 6; divisor--)
        printf("%ld dropped, sum %ld\n", drop_multiples(divisor), add_up(1 + divisor % 2));
    witness(head->next, "after the walks");
}
