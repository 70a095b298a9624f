// Every register, the flags and the whole red zone are live across a load, a store and a misfit.
// expect: widened
#define FIELDS long copy;
#include "case.h"

/* Fills the registers and the red zone from `state`, copies node->value to node->copy, and puts them back. */
struct state {
    unsigned long registers[12], flags, red_zone[16], vectors[32];
} state;
void touch(struct node *node);
#define REGISTERS ".irp r, rbx, rcx, rdx, rsi, rbp, r8, r9, r10, r11, r12, r13, r14\n"
#define SIXTEEN ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n"
__asm__(".text\n"
        "touch: .cfi_startproc\n"
        ".irp r, rbx, rbp, r12, r13, r14, r15\n push %\\r\n .cfi_adjust_cfa_offset 8\n .endr\n"
        "push state+96(%rip)\n popf\n"
        SIXTEEN "mov state+104+8*\\n(%rip), %rax\n mov %rax, -128+8*\\n(%rsp)\n movups state+232+16*\\n(%rip), %xmm\\n\n .endr\n"
        ".set at, 0\n" REGISTERS "mov state+at(%rip), %\\r\n .set at, at+8\n .endr\n"
        "mov (%rdi), %r15\n mov 8(%r15), %rax\n mov %rax, 16(%rdi)\n mov %r15, (%rdi)\n"
        ".set at, 0\n" REGISTERS "mov %\\r, state+at(%rip)\n .set at, at+8\n .endr\n"
        SIXTEEN "mov -128+8*\\n(%rsp), %rax\n mov %rax, state+104+8*\\n(%rip)\n movups %xmm\\n, state+232+16*\\n(%rip)\n .endr\n"
        "pushf\n pop state+96(%rip)\n cld\n"
        ".irp r, r15, r14, r13, r12, rbp, rbx\n pop %\\r\n .cfi_adjust_cfa_offset -8\n .endr\n"
        "ret\n .cfi_endproc\n");

int main(void)
{
    build(NULL);
    nodes[9000]->value = 1L << 50;
    unsigned long hash = 1;
    for (int i = 0; i + 1 < COUNT; i++) {
        for (size_t word = 0; word < sizeof state / 8; word++)
            ((unsigned long *)&state)[word] = hash = mix(hash, word);
        state.flags = (state.flags >> 20 & 0xcd5) | 0x202;
        struct state before = state;
        errno = i;
        touch(nodes[i]);
        CHECK(errno == i && memcmp(&before, &state, sizeof state) == 0);
        hash += nodes[i]->copy;
    }
    printf("%lx\n", hash);
}
