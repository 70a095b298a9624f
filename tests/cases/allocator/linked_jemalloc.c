// A program that calls jemalloc by its own names is pooled, and gets the sizes that the library promises.
// flags: -Wl,--no-as-needed -l:libjemalloc.so.2
// expect: compressed
#include "case.h"
#include <malloc.h>

void *mallocx(size_t, int), *rallocx(void *, size_t, int);
size_t nallocx(size_t, int), sallocx(const void *, int), xallocx(void *, size_t, size_t, int);
void dallocx(void *, int), sdallocx(void *, size_t, int);
int mallctl(const char *, void *, size_t *, void *, size_t);
enum { ZERO = 0x40, ALIGN_64 = 6 };

static size_t allocated(void)
{
    uint64_t epoch = 1;
    size_t bytes, len = sizeof bytes;
    CHECK(mallctl("epoch", NULL, NULL, &epoch, sizeof epoch) == 0);
    CHECK(mallctl("stats.allocated", &bytes, &len, NULL, 0) == 0);
    return bytes;
}

int main(void)
{
    size_t before = allocated(), class = nallocx(sizeof(struct node) + 50, 0);
    for (long i = 0; i < COUNT; i++) {
        nodes[i] = mallocx(sizeof(struct node) + 50, ZERO);
        nodes[i]->value = i % 100;
        if (i)
            nodes[i - 1]->next = nodes[i];
    }
    witness(nodes[COUNT / 2], "from mallocx");
    struct node *node = nodes[COUNT - 1];
    printf("%zu %zu %zu %zu\n", class, sallocx(node, 0), malloc_usable_size(node), xallocx(node, 5000, 0, 0));
    printf("%d\n", (allocated() - before + class * COUNT / 20) / (class * COUNT / 10) == 10);
    ((volatile char *)node)[class - 1] = 7;
    CHECK(rallocx(node, class - 1, 0) == node);
    nodes[COUNT - 2]->next = node = rallocx(node, 3000, ZERO);
    printf("%ld %d %d\n", node->value, ((char *)node)[class - 1], ((char *)node)[2999]);
    for (int i = 0; i < 100; i++) {
        void *aligned = mallocx(40, ALIGN_64);
        CHECK((uintptr_t)aligned % 64 == 0 && sallocx(aligned, 0) == nallocx(40, ALIGN_64));
        i % 2 ? dallocx(aligned, 0) : sdallocx(aligned, 40, ALIGN_64);
    }
    nodes[0]->next = nodes[3];
    sdallocx(nodes[1], class, 0), free(nodes[2]);
    report("end");
}
