// ptrpress makes no lookup of its own that would clear the program's error.
// expect: compressed
#include "case.h"
#include <dlfcn.h>

int main(void)
{
    build(NULL);
    CHECK(!dlopen("./missing.so", RTLD_NOW));
    free(OPAQUE(aligned_alloc(4096, 8192)));
    printf("%s\n", dlerror() ?: "no error");
    report("end");
}
