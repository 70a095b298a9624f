// Threaded code: the nodes hold the addresses of the original's labels.
// expect: compressed
// max-faults: 100
#define FIELDS void *label;
#include "case.h"

int main(void)
{
    static void *const labels[] = {&&add, &&multiply, &&store, &&skip};
    build(NULL);
    EACH(node)
        node->label = node->next && node->next->next ? labels[node->value * 7 % 13 % 4] : &&stop;
    unsigned long total = 0;
    struct node *at = nodes[0];
    goto *at->label;
add:
    total += at->value;
    goto *(at = at->next)->label;
multiply:
    total *= at->value | 1;
    goto *(at = at->next)->label;
store:
    at->value = total % 1000;
    goto *(at = at->next)->label;
skip:
    goto *(at = at->next->next)->label;
stop:
    printf("%lx\n", total);
    report("end");
}
