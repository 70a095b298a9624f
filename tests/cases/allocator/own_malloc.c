// The executable's malloc comes before any preload's, so there is nothing to pool.
// flags: -fno-builtin
// expect: untouched
#include "case.h"
#include "own_malloc.h"

int main(void)
{
    build(NULL);
    char *copy = strdup("from libc");
    CHECK(copy > arena && copy < arena + sizeof arena);
    free(copy);
    report("end");
}
