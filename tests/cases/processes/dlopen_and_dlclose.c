// Two libraries with different code at the same offsets are loaded in turn, most likely at one address.
// The last one hands a node to the kernel by a `syscall` instruction of its own.
// library: first.so -DLIBRARY=value
// library: second.so -DLIBRARY=other
// expect: compressed
#define FIELDS long other;
#include "case.h"
#include <dlfcn.h>

#ifdef LIBRARY
long update(struct node *node)
{
    long total = 0;
    for (; node; node = node->next)
        total += ++node->LIBRARY;
    return total;
}

long show(struct node *node)
{
    long result = SYS_write;
    __asm__ volatile("syscall" : "+a"(result) : "D"(1L), "S"(&node->value), "d"(1L) : "rcx", "r11", "memory");
    return result;
}
#else
int main(void)
{
    build(NULL);
    for (int i = 0; i < 6; i++) {
        void *library = dlopen(i % 2 ? "./second.so" : "./first.so", RTLD_NOW);
        CHECK(library);
        printf("%ld\n", ((long (*)(struct node *))dlsym(library, "update"))(nodes[0]));
        witness(nodes[5000], "after the library's walk");
        if (i == 5)
            CHECK(((long (*)(struct node *))dlsym(library, "show"))(nodes[5065]) == 1);
        CHECK(dlclose(library) == 0);
    }
    report("end");
}
#endif
