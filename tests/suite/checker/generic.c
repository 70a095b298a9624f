// Walks a list with accesses of every kind at many offsets, which the hot tier leaves to the generic
// routines while the walk's pointer is an index.
#define FIELDS long cells[8];
#include "case.h"

#define CELL(text, ...) __asm__ volatile(text : "+r"(hash) : "r"(cell) : "cc", "memory", ##__VA_ARGS__)

/* A store of 7 to a field that is always zero would leave dead code behind it, where no fault counts. */
static void prepare(struct node *node, long i)
{
    for (int cell = 0; cell < 8; cell++)
        node->cells[cell] = i % 1000;
}

int main(void)
{
    build(prepare);
    unsigned long hash = 0;
    for (long lap = 0; lap < 12; lap++) {
        // Not derived from the walk's pointer, which would have to become an address for it.
        struct node **place = nodes;
        EACH(node) {
            char *cell = (char *)OPAQUE((*place++)->cells) + 8 * (lap % 6);
            CELL("movq $7, 8(%1)");
            CELL("addq 8(%1), %0");
            CELL("movb %b0, 8(%1)");
            CELL("addl $3, 8(%1); adcq $0, %0");
            CELL("cmpq $9, %0; movzwl 8(%1), %%eax; adcq %%rax, %0", "rax");
            CELL("movups 8(%1), %%xmm0; movups %%xmm0, (%1)", "xmm0");
            CELL("testb $1, %b0; setne 8(%1)");
        }
    }
    printf("%lx\n", hash);
}
