// Under PR_SET_MDWE nothing is compressed, and a library that binds deeply can still free a node.
// confine: mdwe
// library: module.so -DLIBRARY
// expect: untouched
// reason: mdwe
#include "case.h"
#include <dlfcn.h>

#ifdef LIBRARY
void release(void *node)
{
    free(node);
}
#else
int main(void)
{
    void *early = new_node(0);
    build(NULL);
    void (*release)(void *) = dlsym(dlopen("./module.so", RTLD_NOW | RTLD_DEEPBIND), "release");
    release(early);
    report("end");
}
#endif
