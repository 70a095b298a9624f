// Constants that share a segment with code keep their bytes, even those that spell a system call.
// flags: -Wl,-z,noseparate-code
#include "case.h"

// `nop` eight times, `mov eax, 39`, `syscall` and `ret`.
static const unsigned char table[] = {[0 ... 7] = 0x90, 0xb8, 39, 0, 0, 0, 0x0f, 0x05, 0xc3};

int main(void)
{
    build(NULL);
    printf("%lx\n", mix_bytes(0, table, sizeof table));
    report("end");
}
