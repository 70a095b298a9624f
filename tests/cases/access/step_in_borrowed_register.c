// With every register live, a pointer's record comes to be held in the pointer's own borrowed
// register. Then that pointer steps to a field.
// expect: compressed
#include "case.h"

long twice_the_value(const struct node *node);
__asm__(".intel_syntax noprefix\n"
        ".text\n"
        "twice_the_value:\n"
        ".cfi_startproc\n"
        "xor esi, esi\n"
        "add rsi, [rdi + 8]\n"
        "mov rcx, rdi\n"
        ".fill 13, 1, 0x90\n"
        "inc rax\n"
        ".fill 13, 1, 0x90\n"
        "add rcx, 8\n"
        "add rsi, [rcx]\n"
        "mov rax, rsi\n"
        "ret\n"
        ".cfi_endproc\n"
        ".att_syntax\n");

int main(void)
{
    build(NULL);
    unsigned long hash = 0;
    for (int i = 0; i < COUNT; i++)
        hash = mix(hash, twice_the_value(nodes[i]));
    printf("%lx\n", hash);
}
