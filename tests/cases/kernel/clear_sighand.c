// clone3 with CLONE_CLEAR_SIGHAND, as posix_spawn uses it from glibc 2.39, which has no other way
// to do POSIX_SPAWN_SETCGROUP. The child has no handlers, and can still touch the pool.
#include "case.h"
#include <linux/sched.h>

static void handler(int signal)
{
    _exit(99);
}

static NOINLINE void in_child(void)
{
    struct sigaction segv, user, pipe;
    sigaction(SIGSEGV, NULL, &segv), sigaction(SIGUSR1, NULL, &user), sigaction(SIGPIPE, NULL, &pipe);
    _exit((segv.sa_handler == SIG_DFL) + 2 * (user.sa_handler == SIG_DFL) + 4 * (pipe.sa_handler == SIG_IGN) +
          8 * (nodes[5007]->value == 7));
}

static int spawn(struct clone_args arguments)
{
    long child = SYS_clone3;
    arguments.flags |= CLONE_CLEAR_SIGHAND, arguments.exit_signal = SIGCHLD;
    __asm__ volatile("syscall; test %0, %0; jnz 1f; and $-16, %%rsp; call *%%rdx; 1:"
                     : "+a"(child) : "D"(&arguments), "S"(sizeof arguments), "d"(in_child) : "rcx", "r11", "memory");
    return child < 0 ? child : wait_for(child);
}

int main(void)
{
    static char stack[64 << 10];
    REQUIRE(syscall(SYS_clone3, NULL, 0) == -1 && errno == EINVAL);
    build(NULL);
    signal(SIGSEGV, handler), signal(SIGUSR1, handler), signal(SIGPIPE, SIG_IGN);
    printf("%x\n", spawn((struct clone_args){0}));
    printf("%x\n", spawn((struct clone_args){CLONE_VM | CLONE_VFORK, .stack = (long)stack, .stack_size = sizeof stack}));
    CHECK(signal(SIGUSR1, SIG_DFL) == handler);
    report("end");
}
