// A thread that outlives the first one compresses, loads a library and allocates at new sites.
#include "case.h"
#include <dlfcn.h>

static int is_zombie(void)
{
    char state = 0;
    FILE *file = fopen("/proc/self/stat", "r");
    CHECK(file && fscanf(file, "%*d %*s %c", &state) == 1 && fclose(file) == 0);
    return state == 'Z';
}

static void *work(void *unused)
{
    while (!is_zombie())
        usleep(1000);
    CHECK(dlopen("libm.so.6", RTLD_NOW));
    build(NULL);
    report("end");
    return unused;
}

int main(void)
{
    start_thread(work, 0);
    pthread_exit(NULL);
}
