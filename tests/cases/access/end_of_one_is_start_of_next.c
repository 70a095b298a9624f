// A pointer to the end of one object equals the start of the next, and a compiler may use either
// for the other. Its record changes at that moment, here just before it crosses a call to a clone.
// expect: compressed
#include "case.h"

_Static_assert(sizeof(struct node) == 80, "the distance in the code below");

/* first->value + 2 * second->value */
long weigh(const struct node *first, const struct node *second);
__asm__(".intel_syntax noprefix\n"
        ".text\n"
        "weigh:\n"
        ".cfi_startproc\n"
        "push rbx\n"
        ".cfi_adjust_cfa_offset 8\n"
        ".cfi_offset rbx, -16\n"
        "lea rbx, [rdi + 80]\n"
        "{disp32} mov rdi, [rbx - 72]\n"
        "cmp rbx, rsi\n"
        "je 2f\n"
        "mov rbx, rsi\n"
        "2: add rdi, [rbx + 8]\n"
        "call identity\n"
        "add rax, [rbx + 8]\n"
        "pop rbx\n"
        ".cfi_adjust_cfa_offset -8\n"
        "ret\n"
        ".cfi_endproc\n"
        "identity:\n"
        ".cfi_startproc\n"
        "mov rax, rdi\n"
        "ret\n"
        ".cfi_endproc\n"
        ".att_syntax\n");

int main(void)
{
    build(NULL);
    unsigned long hash = 0;
    for (int i = 1; i < COUNT; i++)
        hash = mix(hash, weigh(nodes[i - 1], nodes[i]));
    printf("%lx\n", hash);
}
