// A program that has used up `vm.max_map_count` can still store anything, and make new system calls.
// expect: wide
// reason: out-of-space
#include "limit.h"

int main(void)
{
    long most, count = 0;
    FILE *file = fopen("/proc/sys/vm/max_map_count", "r");
    REQUIRE(file && fscanf(file, "%ld", &most) == 1 && most <= 2000000);
    build(NULL);
    report("before");
    while (mmap(NULL, 4096, count % 2 ? PROT_READ : PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED)
        count++;
    nodes[5000]->value = 1L << 60;
    printf("%d %d\n", count > most - 200, getppid() >= 0);
    report("end");
}
