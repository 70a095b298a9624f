// A library that reads nodes is loaded and unloaded many times, and leaves neither memory nor mappings behind.
// library: plugin.so -DLIBRARY
// options: --max-slowdown off
// expect: compressed
#include "case.h"
#include <dlfcn.h>

#ifdef LIBRARY
long visit(struct node *node)
{
    long total = 0;
    for (int i = 0; i < 5; i++, node = node->next)
        total += node->value;
    return total;
}
#else
static long mappings(void)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    long count = 0;
    for (int letter; (letter = getc(maps)) != EOF;)
        count += letter == '\n';
    fclose(maps);
    return count;
}

static long reload(int times)
{
    long total = 0;
    for (int i = 0; i < times; i++) {
        void *library = dlopen("./plugin.so", RTLD_NOW);
        CHECK(library);
        total += ((long (*)(struct node *))dlsym(library, "visit"))(nodes[i]);
        CHECK(dlclose(library) == 0);
    }
    return total;
}

int main(void)
{
    build(NULL);
    long total = reload(100), memory = anonymous_kib(), count = mappings();
    total += reload(600);
    witness_that(anonymous_kib() < memory + 1500 && mappings() < count + 10, "after the reloads");
    printf("%ld\n", total);
}
#endif
