// The program's own `syscall` instruction, with a number that no `mov` before it gives away.
// expect: compressed
#define FIELDS char text[16];
#include "case.h"

static NOINLINE long system_call(long number, long a, void *b, long c)
{
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
}

int main(void)
{
    build(NULL);
    copy_bytes(nodes[5000]->text, "from a node\n", 12);
    witness(nodes[5000], "with the text");
    CHECK(system_call(OPAQUE(SYS_write), 1, nodes[5000]->text, 12) == 12);
    report("end");
}
