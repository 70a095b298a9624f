// A new thread or child is watched from its first instruction, at calls that have never run before.
// expect: compressed
#define FIELDS char text[8];
#include "case.h"

#define WRITE_NODE() ({ \
    long result = SYS_write; \
    __asm__ volatile("syscall" : "+a"(result) : "D"(1), "S"(nodes[5000]->text), "d"(7) : "rcx", "r11", "memory"); \
    result; \
})

static void *in_thread(void *unused)
{
    return (void *)WRITE_NODE();
}

int main(void)
{
    build(NULL);
    copy_bytes(nodes[5000]->text, "a node\n", 7);
    pid_t child = fork();
    if (child == 0)
        _exit(join_thread(start_thread(in_thread, 0)));
    printf("thread: %d\n", WEXITSTATUS(wait_for(child)));
    if ((child = fork()) == 0)
        _exit(WRITE_NODE());
    printf("fork: %d\n", WEXITSTATUS(wait_for(child)));
    witness(nodes[5000], "before vfork");
    if ((child = vfork()) == 0)
        _exit(WRITE_NODE());
    printf("vfork: %d\n", WEXITSTATUS(wait_for(child)));
    report("end");
}
