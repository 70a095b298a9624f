// A program that can lock all of its memory natively can under ptrpress, and one that cannot, cannot.
// expect: wide
// reason: locked-memory
#include "limit.h"

static int lock_as_user(rlim_t limit)
{
    pid_t child = fork();
    if (child == 0) {
        set_limit(RLIMIT_MEMLOCK, limit);
        CHECK(geteuid() != 0 || setuid(65534) == 0);
        if (mlockall(MCL_CURRENT | MCL_FUTURE) != 0)
            _exit(errno);
        // Locked pages refuse to be discarded.
        void *later = mmap(NULL, MIB / 4, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        void *node = (void *)((uintptr_t)nodes[5000] & -4096);
        _exit(later == MAP_FAILED || !madvise(later, 4096, MADV_DONTNEED) || !madvise(node, 4096, MADV_DONTNEED));
    }
    return WEXITSTATUS(wait_for(child));
}

int main(void)
{
    struct rlimit limit;
    REQUIRE(getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_max >= 8 * MIB);
    build(NULL);
    printf("%d %d\n", lock_as_user(8 * MIB), lock_as_user(MIB));
    set_limit(RLIMIT_MEMLOCK, 8 * MIB);
    CHECK(mlockall(MCL_CURRENT) == 0);
    report("end");
}
