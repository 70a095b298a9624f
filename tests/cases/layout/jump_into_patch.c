// Branches land on each of the short instructions that a five-byte patch over the access would cover.
// expect: compressed
#include "case.h"

long enter(struct node *node, long where);
__asm__(".text\n"
        "enter: .cfi_startproc\n"
        "  xor %eax, %eax\n"
        "  lea 8(%rdi), %rdx\n"
        "  lea 1f(%rip), %rcx\n"
        "  lea (%rcx,%rsi,2), %rcx\n"
        "  jmp *%rcx\n"
        "1: mov (%rdx), %eax\n"
        "  inc %eax\n"
        "  add (%rdx), %eax\n"
        "  inc %eax\n"
        "  ret\n"
        "  .cfi_endproc\n");

int main(void)
{
    build(NULL);
    unsigned long hash = 0;
    for (long i = 0; i < COUNT; i++)
        hash = mix(hash, enter(nodes[i], i % 5));
    printf("%lx\n", hash);
}
