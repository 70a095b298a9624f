/* A bump allocator that rejects blocks that are not its own. */
static _Alignas(16) char arena[256 << 20];
static size_t used;

void *malloc(size_t size)
{
    if (size > sizeof arena / 2)
        return NULL;
    char *block = arena + __atomic_fetch_add(&used, (size + 31) & ~15UL, __ATOMIC_RELAXED) + 16;
    ((size_t *)block)[-1] = size;
    return block;
}

void free(void *block)
{
    if (block && (size_t)((char *)block - arena) >= sizeof arena)
        abort();
}

size_t malloc_usable_size(void *block)
{
    free(block);
    return block ? ((size_t *)block)[-1] : 0;
}

void *calloc(size_t count, size_t size)
{
    return malloc(count * size);
}

void *realloc(void *old, size_t size)
{
    size_t kept = malloc_usable_size(old);
    void *block = malloc(size);
    return block && old ? memcpy(block, old, kept < size ? kept : size) : block;
}
