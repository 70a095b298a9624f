// A hot loop runs off the end of the list: index 0 must not read as a node.
// expect: no-stats
// signal: SIGSEGV
#include "case.h"

int main(void)
{
    build(NULL);
    report("before");
    long total = 0;
    struct node *node = OPAQUE(nodes[0]);
    for (long i = OPAQUE(COUNT); i >= 0; i--, node = node->next)
        total += node->value;
    printf("survived with %ld\n", total);
}
