// A node's address left in a register that the system call doesn't use is no reason to expand.
// expect: compressed
#include "case.h"

static NOINLINE long write_with_leftovers(struct node *node)
{
    register struct node *r10 __asm__("r10") = node, *r8 __asm__("r8") = node, *r9 __asm__("r9") = node;
    long result;
    __asm__ volatile("mov %[number], %%eax; syscall"
                     : "=a"(result)
                     : [number] "i"(SYS_write), "D"(1L), "S"("line\n"), "d"(5L), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return result;
}

int main(void)
{
    build(NULL);
    CHECK(write_with_leftovers(nodes[5000]) == 5);
    CHECK(write(1, OPAQUE((char *)8), 1) == -1 && errno == EFAULT);
    report("end");
}
