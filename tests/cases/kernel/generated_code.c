// Code that the program writes, and later rewrites, reads a node and hands it to the kernel.
// expect: wide
#include "case.h"

int main(void)
{
    build(NULL);
    unsigned char *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, "\xb8\x01\0\0\0\x0f\x05\xc3", 8);   /* mov eax, SYS_write; syscall; ret */
    memcpy(code + 16, "\x48\x8b\x47\x08\xc3", 5);    /* mov rax, [rdi+8]; ret */
    CHECK(mprotect(code, 4096, PROT_READ | PROT_WRITE | PROT_EXEC) == 0);
    CHECK(((long (*)(long, void *, long))code)(1, &nodes[5065]->value, 1) == 1);
    long (*load)(struct node *) = (long (*)(struct node *))(code + 16), total = 0;
    EACH(node)
        total += load(node);
    code[19] = 16;
    EACH(node)
        total += load(node);
    printf(" %ld\n", total);
    report("end");
}
