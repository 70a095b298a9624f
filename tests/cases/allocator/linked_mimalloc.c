// mimalloc's own names, on pooled objects and beside a heap of the program's.
// flags: -Wl,--no-as-needed -l:libmimalloc.so.2
// expect: compressed
#include "case.h"
#include <stdbool.h>

void *mi_zalloc(size_t), *mi_rezalloc(void *, size_t), *mi_expand(void *, size_t), *mi_malloc_aligned(size_t, size_t);
void *mi_heap_new(void), *mi_heap_malloc(void *, size_t);
size_t mi_usable_size(const void *), mi_good_size(size_t);
void mi_free(void *), mi_free_size(void *, size_t), mi_heap_destroy(void *);
bool mi_is_in_heap_region(const void *);

int main(void)
{
    for (long i = 0; i < COUNT; i++) {
        nodes[i] = mi_zalloc(sizeof(struct node));
        nodes[i]->value = i % 100;
        if (i)
            nodes[i - 1]->next = nodes[i];
    }
    witness(nodes[COUNT / 2], "from mi_zalloc");
    struct node *node = nodes[COUNT - 1];
    printf("%zu %zu %d\n", mi_good_size(sizeof *node), mi_usable_size(node), mi_is_in_heap_region(node));
    printf("%d %d\n", mi_expand(node, 70) == node, mi_expand(node, 5000) == NULL);
    nodes[COUNT - 2]->next = node = mi_rezalloc(node, 3000);
    printf("%ld %d\n", node->value, ((char *)node)[2999]);
    void *heap = mi_heap_new(), *aligned = mi_malloc_aligned(40, 64);
    CHECK(mi_heap_malloc(heap, sizeof *node) && (uintptr_t)aligned % 64 == 0);
    mi_heap_destroy(heap);
    nodes[0]->next = nodes[3];
    mi_free(aligned), mi_free_size(nodes[1], sizeof *node), free(nodes[2]);
    report("end");
}
