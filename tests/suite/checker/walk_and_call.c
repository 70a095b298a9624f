// Makes a system call at each step of a walk, so that a request finds an index in a register.
#include "case.h"

int main(void)
{
    build(NULL);
    unsigned long hash = 0;
    for (struct node *node = OPAQUE(nodes[0])->next, *next; node; node = next) {
        long result = SYS_getuid;
        next = node->next;
        __asm__ volatile("syscall" : "+a"(result), "+r"(next) : : "rcx", "r11", "memory");
        hash = mix(hash, node->value + result);
    }
    printf("%lx\n", hash);
}
