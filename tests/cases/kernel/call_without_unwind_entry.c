// A system call that no unwind entry covers is watched like any other.
// expect: compressed
// if-scanned: unpatchable-system-call
#define FIELDS char text[8];
#include "case.h"

long bare_write(int descriptor, const void *bytes, size_t count);
__asm__(".text; .globl bare_write; bare_write: push $1; pop %rax; syscall; ret");

int main(void)
{
    build(NULL);
    copy_bytes(nodes[5000]->text, "a node\n", 7);
    CHECK(bare_write(1, nodes[5000]->text, 7) == 7);
    report("end");
}
