// The bytes between the size asked for and the usable size are the program's, through realloc too.
// flags: -fno-builtin -U_FORTIFY_SOURCE
// expect: compressed
#define FIELDS long odd;
#include "case.h"
#include <malloc.h>

int main(void)
{
    build(NULL);
    CHECK(malloc_usable_size(NULL) == 0);
    for (int i = 0; i < COUNT; i += 3) {
        size_t usable = malloc_usable_size(nodes[i]);
        CHECK(usable >= sizeof(struct node));
        for (size_t at = sizeof(struct node); at < usable; at++)
            ((volatile char *)nodes[i])[at] = i + at;
    }
    report("filled");
    for (int i = 0; i < COUNT; i += 3) {
        size_t usable = malloc_usable_size(nodes[i]);
        char *bytes = i % 2 ? realloc(nodes[i], 2000) : (char *)nodes[i];
        for (size_t at = sizeof(struct node); at < usable; at++)
            CHECK(bytes[at] == (char)(i + at));
    }
    for (size_t size = 1; size < 1100; size++) {
        char *first = malloc(size), *second = malloc(size);
        CHECK(malloc_usable_size(first) >= size);
        memset(second, 2, malloc_usable_size(second));
        memset(first, 1, malloc_usable_size(first));
        CHECK(second[0] == 2 && second[malloc_usable_size(second) - 1] == 2);
    }
}
