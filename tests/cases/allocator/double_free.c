// expect: no-stats
// signal: SIGABRT
#include "case.h"

int main(void)
{
    build(NULL);
    report("before");
    /* The message is not glibc's. */
    close(2);
    for (long i = 100; i < 200; i++) {
        struct node *node = nodes[i < 150 ? 2 * i : 200]->next;
        node->value = 0;
        free(OPAQUE(node));
    }
}
