// The registers that setjmp saved hold node addresses, whatever the loop that jumps held.
// expect: compressed
#include "case.h"
#include <setjmp.h>

static jmp_buf target;
static struct node *found;

static NOINLINE void search(struct node *node, int depth)
{
    if (depth)
        search(node->next, depth - 1);
    for (; node; node = node->next)
        if (node->value % 50 == 49) {
            found = node;
            longjmp(target, node->value);
        }
}

static NOINLINE long attempt(struct node *start, int depth)
{
    struct node *second = start->next;
    if (setjmp(target))
        return start->value + second->value + found->next->value;
    search(second, depth);
    return -1;
}

int main(void)
{
    build(NULL);
    unsigned long hash = 0;
    for (int i = 0; i < COUNT - 200; i++)
        hash = mix(hash, attempt(nodes[i], i % 7));
    printf("%lx\n", hash);
}
