// glibc's own names for free and realloc cannot take a pool's objects, so nothing is pooled.
// flags: -fno-builtin -Wl,-z,now
// expect: untouched
#include "case.h"

void __libc_free(void *block);

int main(void)
{
    build(NULL);
    report("end");
    for (int i = 0; i < COUNT; i++)
        __libc_free(nodes[i]);
}
