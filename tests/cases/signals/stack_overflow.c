// expect: no-stats
// signal: SIGSEGV
#include "case.h"

static NOINLINE long descend(struct node *node)
{
    volatile long frame[64];
    frame[0] = node->value;
    return node->value < 0 ? 0 : descend(node->next ?: nodes[0]) + frame[0];
}

int main(void)
{
    build(NULL);
    report("before");
    return descend(nodes[0]);
}
