// The user's preloaded allocator is the one underneath: it gets the large blocks, and none of a pool's.
// flags: -fno-builtin
// library: allocator.so -DLIBRARY
// env: LD_PRELOAD=./allocator.so
// expect: compressed
#include "case.h"
#include <dlfcn.h>

#ifdef LIBRARY
#include "own_malloc.h"

int owns(char *block)
{
    return block > arena && block < arena + sizeof arena;
}
#else
int main(void)
{
    build(NULL);
    int (*owns)(void *) = dlsym(RTLD_DEFAULT, "owns");
    struct node *grown = realloc(nodes[COUNT - 1], 100000);
    nodes[COUNT - 2]->next = grown;
    printf("%d %d\n", owns(malloc(100000)), owns(grown));
    report("end");
    free(grown);
    free(nodes[5000]);
}
#endif
