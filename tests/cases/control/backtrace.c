// Return addresses are the original ones, in frames that walk nodes.
// expect: compressed
#include "case.h"
#include <dlfcn.h>
#include <execinfo.h>

static NOINLINE void trace(void)
{
    void *frames[64];
    int count = backtrace(frames, 64);
    for (int i = 0; i < count; i++) {
        Dl_info module;
        CHECK(dladdr(frames[i], &module));
        printf("%tx ", (char *)frames[i] - (char *)module.dli_fbase);
    }
    putchar('\n');
}

static NOINLINE long descend(struct node *node, int depth)
{
    if (depth)
        return OPAQUE(descend(node->next, depth - 1)) + node->value;
    if (node->value == 99 && node->next->unused[0])
        trace();
    return node->value;
}

int main(void)
{
    build(NULL);
    for (int i = 1000; i < COUNT; i += 3000)
        nodes[i]->unused[0] = 1;
    long total = 0;
    for (int i = 0; i < COUNT - 10; i++)
        total += descend(nodes[i], i / 3000);
    printf("%ld\n", total);
}
