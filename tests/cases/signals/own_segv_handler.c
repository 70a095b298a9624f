// The handler, on a small alternate stack, sees its own faults with their instruction, and no others.
// expect: compressed
#include "case.h"
#include <sys/auxv.h>
#include <ucontext.h>

static char *guarded, *stack;
static size_t stack_size;
static volatile int faults, wrong;
extern char faulting_store[];

/* The store follows an access to a node, so it is part of the emitted code. */
void copy_value(struct node *node, char *to);
__asm__(".text\n copy_value: .cfi_startproc\n mov 8(%rdi), %rax\n"
        "faulting_store: mov %rax, (%rsi)\n ret\n .cfi_endproc\n");

static void handle(int signal, siginfo_t *info, void *argument)
{
    greg_t *registers = ((ucontext_t *)argument)->uc_mcontext.gregs;
    char *here = __builtin_frame_address(0);
    faults++;
    wrong += signal != SIGSEGV || info->si_addr != guarded || info->si_code != SEGV_ACCERR;
    wrong += registers[REG_RIP] != (greg_t)faulting_store || here < stack || here >= stack + stack_size;
    wrong += registers[REG_RAX] != ((struct node *)registers[REG_RDI])->value;
    mprotect(guarded, 4096, PROT_READ | PROT_WRITE);
}

int main(void)
{
    /* Room for the handler's frame and for one more, since the handler touches a node itself. */
    stack_size = 2 * (getauxval(AT_MINSIGSTKSZ) ?: 4096) + 2048;
    guarded = mmap(NULL, 4096 + stack_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    stack = (char *)mmap(NULL, 4096 + stack_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + 4096;
    CHECK(mprotect(stack, stack_size, PROT_READ | PROT_WRITE) == 0);
    CHECK(sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = stack_size}, NULL) == 0);
    struct sigaction action = {.sa_sigaction = handle, .sa_flags = SA_SIGINFO | SA_ONSTACK}, old;
    CHECK(sigaction(SIGSEGV, &action, &old) == 0 && old.sa_handler == SIG_DFL);
    build(NULL);
    for (int i = 0; i < COUNT; i++) {
        if (i % 1000 == 500)
            mprotect(guarded, 4096, PROT_NONE);
        copy_value(nodes[i], guarded);
    }
    stack_t current;
    CHECK(sigaction(SIGSEGV, NULL, &old) == 0 && old.sa_sigaction == handle);
    CHECK(sigaltstack(NULL, &current) == 0 && current.ss_sp == stack && current.ss_size == stack_size);
    printf("%d faults, %d wrong\n", faults, wrong);
    report("end");
}
