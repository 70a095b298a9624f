// The first thread is noticed however large its table of TLS modules is.
// library: module.so -DLIBRARY
#ifdef LIBRARY
__thread int variable;
#else
#include "case.h"
#include <dlfcn.h>

enum { MODULES = 80, BATCH = 40 };

// Returns how many of its objects someone else has changed.
static void *churn(void *owner)
{
    long changed = 0;
    for (int round = 0; round < 50000; round++) {
        volatile long *objects[BATCH];
        for (int i = 0; i < BATCH; i++)
            *(objects[i] = malloc(16)) = (long)owner + i;
        for (int i = 0; i < BATCH; i++)
            changed += *objects[i] != (long)owner + i, free((void *)objects[i]);
    }
    return (void *)changed;
}

int main(void)
{
    static char bytes[1 << 16], path[32];
    ssize_t size = read(open("module.so", O_RDONLY), bytes, sizeof bytes);
    for (int i = 0; i < MODULES; i++) {
        sprintf(path, "./copy%d.so", i);
        int copy = creat(path, 0700);
        CHECK(write(copy, bytes, size) == size && close(copy) == 0 && dlopen(path, RTLD_NOW));
    }
    pthread_t other = start_thread(churn, BATCH);
    long changed = (long)churn(NULL);
    printf("%ld changed\n", changed + join_thread(other));
    build(NULL);
    report("end");
}
#endif
