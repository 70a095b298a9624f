// So do constants that assembly keeps inside a function, where a scan cannot tell what they are.
// if-scanned: unpatchable-system-call
#include "case.h"

const unsigned char *constants(void);
__asm__(".text; .globl constants; constants: .cfi_startproc; lea 1f(%rip), %rax; ret\n"
        "1: .byte 0xb8, 39, 0, 0, 0, 0x0f, 0x05, 0xc3; .cfi_endproc");

int main(void)
{
    build(NULL);
    printf("%lx\n", mix_bytes(0, constants(), 8));
    report("end");
}
