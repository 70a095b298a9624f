// The stack can grow into the room that the runtime holds.
// expect: wide
// reason: out-of-space
#include "limit.h"

static NOINLINE long descend(long depth)
{
    volatile char frame[4000] = {1};
    return depth ? descend(depth - 1) + frame[0] : nodes[5007]->value;
}

int main(void)
{
    build(NULL);
    long pages;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(fscanf(file, "%ld", &pages) == 1 && fclose(file) == 0);
    // Natively this is ample. Under ptrpress, less than the descent is left beside the ballast.
    set_limit(RLIMIT_AS, pages * 4096 + (is_hidden((uintptr_t)nodes[5000]) ? 2 : 10) * MIB);
    printf("%ld\n", descend(1500));
    report("end");
}
