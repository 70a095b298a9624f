// The library binds to libc's own malloc family, and blocks cross between it and the program.
// library: deep.so -DLIBRARY
// expect: compressed
#include "case.h"
#include <dlfcn.h>

#ifdef LIBRARY
struct node *replace(struct node *node, int how)
{
    if (how)
        return realloc(node, 2 * sizeof *node);
    struct node *copy = malloc(sizeof *copy);
    *copy = *node;
    free(node);
    return copy;
}
#else
int main(void)
{
    build(NULL);
    void *library = dlopen("./deep.so", RTLD_NOW | RTLD_DEEPBIND);
    CHECK(library);
    struct node *(*replace)(struct node *, int) = dlsym(library, "replace");
    for (int i = 5000; i < 5100; i++)
        nodes[i - 1]->next = nodes[i] = replace(nodes[i], i % 2);
    report("replaced");
    for (int i = 5000; i < 5100; i++)
        free(nodes[i]);
    nodes[4999]->next = nodes[5100];
    report("end");
}
#endif
