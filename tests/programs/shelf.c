/* A library that builds a list, and lends its allocator: through a wrapper, and through a hook. */
#include <stdlib.h>

struct book { struct book *next; long pages; long copies; };

void *(*shelf_hook)(size_t) = malloc;

void *shelf_allocate(size_t bytes)
{
    void *block = malloc(bytes);
    if (!block)
        abort();
    return block;
}

struct book *shelf_add(struct book *next, long pages)
{
    struct book *book = shelf_hook(sizeof *book);
    book->next = next, book->pages = pages % 200, book->copies = 0;
    return book;
}

long shelf_pages(const struct book *book)
{
    long pages = 0;
    for (; book; book = book->next)
        pages += book->pages + book->copies * 3;
    return pages;
}
