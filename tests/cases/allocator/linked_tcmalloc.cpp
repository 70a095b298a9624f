// tcmalloc's `new`, its own names and its statistics, on pooled objects.
// flags: -Wl,--no-as-needed -l:libtcmalloc_minimal.so.4
// expect: compressed
#include "case.h"

extern "C" {
size_t tc_nallocx(size_t, int), tc_malloc_size(void *), MallocExtension_GetAllocatedSize(const void *);
void *tc_realloc(void *, size_t);
void tc_free_sized(void *, size_t);
int MallocExtension_GetNumericProperty(const char *, size_t *), MallocExtension_GetOwnership(const void *);
}

static size_t allocated()
{
    size_t bytes = 0;
    CHECK(MallocExtension_GetNumericProperty("generic.current_allocated_bytes", &bytes));
    return bytes;
}

int main()
{
    size_t before = allocated(), size = tc_nallocx(sizeof(node), 0);
    for (long i = 0; i < COUNT; i++) {
        nodes[i] = new node{nullptr, i % 100, {}};
        if (i)
            nodes[i - 1]->next = nodes[i];
    }
    witness(nodes[COUNT / 2], "from new");
    node *last = nodes[COUNT - 1];
    printf("%zu %zu %zu %d\n", size, tc_malloc_size(last), MallocExtension_GetAllocatedSize(last),
           MallocExtension_GetOwnership(last));
    printf("%d\n", (allocated() - before + size * COUNT / 20) / (size * COUNT / 10) == 10);
    nodes[COUNT - 2]->next = static_cast<node *>(tc_realloc(last, 3000));
    nodes[0]->next = nodes[3];
    delete nodes[1];
    tc_free_sized(nodes[2], sizeof(node));
    report("end");
}
