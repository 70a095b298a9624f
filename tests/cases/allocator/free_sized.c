// C23's sized frees take pooled objects, and pass an allocator underneath only its own.
// library: allocator.so -DLIBRARY -fno-builtin
// env: LD_PRELOAD=./allocator.so
#include "case.h"

void free_sized(void *, size_t) __attribute__((weak));
void free_aligned_sized(void *, size_t, size_t) __attribute__((weak));

#ifdef LIBRARY
static _Alignas(64) char arena[64 << 20], *next = arena;

void *aligned_alloc(size_t alignment, size_t size)
{
    char *block = next + -(uintptr_t)next % alignment;
    next = block + size;
    return block;
}

void *malloc(size_t size) { return aligned_alloc(16, size); }
void *calloc(size_t count, size_t size) { return aligned_alloc(16, count * size); }
void *realloc(void *block, size_t size) { return block ? memmove(malloc(size), block, size) : malloc(size); }

void free(void *block)
{
    if (block && (uintptr_t)block - (uintptr_t)arena >= sizeof arena)
        abort();
}

void free_sized(void *block, size_t size) { free(block); }
void free_aligned_sized(void *block, size_t alignment, size_t size) { free(block); }
#else
int main(void)
{
    build(NULL);
    report("before");
    for (int i = 0; i < COUNT; i++)
        free_sized(nodes[i], sizeof *nodes[i]);
    for (size_t size = 64; size < 5000; size += 64)
        free_aligned_sized(aligned_alloc(64, size), 64, size), free_sized(malloc(size), size);
}
#endif
