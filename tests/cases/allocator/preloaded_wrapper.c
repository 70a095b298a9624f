// A preload that only counts and forwards sees every call, and hides no thread from ptrpress.
// flags: -fno-builtin -fno-optimize-sibling-calls
// library: counter.so -DLIBRARY
// env: LD_PRELOAD=./counter.so
// expect: compressed
#include "case.h"
#include <dlfcn.h>

#ifdef LIBRARY
_Atomic long calls;

#define FORWARD(name, ...) \
    static __typeof__(name) *next; \
    if (!next) \
        next = dlsym(RTLD_NEXT, #name); \
    calls++; \
    return next(__VA_ARGS__)

void *calloc(size_t count, size_t size)
{
    FORWARD(calloc, count, size);
}

void *malloc(size_t size)
{
    FORWARD(malloc, size);
}

void free(void *block)
{
    FORWARD(free, block);
}
#else
static void *churn(void *unused)
{
    for (int i = 0; i < 50000; i++)
        free(new_node(1));
    return unused;
}

int main(void)
{
    _Atomic long *calls = dlsym(RTLD_DEFAULT, "calls");
    pthread_t threads[] = {start_thread(churn, 0), start_thread(churn, 0)};
    build(NULL);
    join_thread(threads[0]);
    join_thread(threads[1]);
    printf("%ld calls\n", *calls);
    report("end");
}
#endif
