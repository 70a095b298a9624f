// From glibc 2.41 a thread is cancelled only if the signal finds it between its last look at a flag
// and the end of its `syscall`. This does the same, and a signal that is shown another address is
// lost.
#include "case.h"
#include <stdatomic.h>
#include <sys/time.h>
#include <ucontext.h>

enum { ROUNDS = 3000 };

extern char window_start[], window_end[], cancelled[], __executable_start[], etext[];
long cancellable_read(int descriptor, void *buffer, size_t count, atomic_int *flag);
__asm__(".text; .globl cancellable_read, window_start, window_end, cancelled\n"
        "cancellable_read: .cfi_startproc\n"
        "window_start: cmpl $0, (%rcx); jne cancelled; mov $0, %eax; syscall\n"
        "window_end: ret\n"
        "cancelled: mov $-125, %rax; ret; .cfi_endproc");

static atomic_int flag;
static volatile long lost;

static void handler(int signal, siginfo_t *info, void *context)
{
    greg_t *address = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    flag = 1;
    if ((greg_t)window_start <= *address && *address < (greg_t)window_end)
        *address = (greg_t)cancelled;
    else
        lost += *address < (greg_t)__executable_start || *address >= (greg_t)etext;
}

int main(void)
{
    build(NULL);
    int ends[2], empty = open("/dev/null", O_RDONLY);
    char byte;
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | SA_RESTART};
    CHECK(pipe(ends) == 0 && sigaction(SIGALRM, &action, NULL) == 0);
    for (int round = 0; round < ROUNDS; round++) {
        flag = 0;
        long result = SYS_setitimer;
        struct itimerval once = {.it_value.tv_usec = 20};
        __asm__ volatile("syscall" : "+a"(result) : "D"(ITIMER_REAL), "S"(&once), "d"(0) : "rcx", "r11", "memory");
        // Most signals find it on its way into the kernel, and some find it waiting there.
        while (cancellable_read(round % 8 ? empty : ends[0], &byte, 1, &flag) != -125) {}
    }
    printf("%ld lost\n", lost);
    report("end");
}
