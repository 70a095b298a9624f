/* Uses shelf.c for a list of 24 bytes a node, and its allocators for two more, of 16 and 40. */
#include <stdio.h>
#include <stdlib.h>

struct book;
struct loan { struct loan *next; struct book *book; };
struct note { struct note *next; struct loan *loan; double marks[3]; };

extern void *(*shelf_hook)(size_t);
void *shelf_allocate(size_t bytes);
struct book *shelf_add(struct book *next, long pages);
long shelf_pages(const struct book *book);

int main(int argc, char **argv)
{
    struct book *books = NULL;
    struct loan *loans = NULL;
    struct note *notes = NULL;
    for (int i = 0; i < argc * 30000; i++) {
        books = shelf_add(books, i);
        struct loan *loan = shelf_allocate(sizeof *loan);
        loan->next = loans, loan->book = books, loans = loan;
        struct note *note = shelf_hook(sizeof *note);
        note->next = notes, note->loan = loan, note->marks[0] = i, notes = note;
    }
    double marks = 0;
    for (; notes; notes = notes->next)
        marks += notes->marks[0] + (notes->loan->next != NULL);
    printf("%ld %.0f\n", shelf_pages(loans->book), marks);
    return !argv;
}
