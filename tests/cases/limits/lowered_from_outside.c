// The same where another process lowers it, and the program then takes all that is left.
// expect: wide
// reason: out-of-space
#define COUNT 600000
#include "limit.h"

int main(void)
{
    build(NULL);
    report("before");
    struct rlimit limit = {128 * MIB, 128 * MIB};
    pid_t child = fork();
    if (child == 0)
        _exit(prlimit(getppid(), RLIMIT_AS, &limit, NULL));
    CHECK(wait_for(child) == 0);
    long mapped = 0;
    for (long size = MIB; size >= 4096; size /= 16)
        while (mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED)
            mapped += size;
    for (int i = 0; i < 8; i++)
        nodes[5000]->unused[i] = 1L << 60;
    printf("%d\n", mapped > 56 * MIB);
    report("end");
}
