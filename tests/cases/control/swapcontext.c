// Coroutines on small stacks are suspended in mid-walk while the layout changes, with every signal blocked in one.
// expect: widened
#include "case.h"
#include <ucontext.h>

static ucontext_t scheduler, walkers[2];
static unsigned long hash;
static int finished;

static void walk(int number)
{
    EACH(node) {
        hash = mix(hash, node->value += number);
        if (node->value % 64 == 0)
            swapcontext(&walkers[number], &scheduler);
    }
    finished |= 1 << number;
}

int main(void)
{
    build(NULL);
    for (int i = 0; i < 2; i++) {
        char *stack = mmap(NULL, 4096 + 16384, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        mprotect(stack, 4096, PROT_NONE);
        getcontext(&walkers[i]);
        walkers[i].uc_stack = (stack_t){.ss_sp = stack + 4096, .ss_size = 16384};
        walkers[i].uc_link = &scheduler;
        if (i)
            sigfillset(&walkers[i].uc_sigmask);
        makecontext(&walkers[i], (void (*)(void))walk, 1, i);
    }
    for (int turn = 0; finished != 3; turn++) {
        if (turn % 20 == 0 && turn < 200)
            nodes[COUNT - 1 - turn]->value = 1L << turn / 4;
        if (!(finished >> turn % 2 & 1))
            swapcontext(&scheduler, &walkers[turn % 2]);
    }
    printf("%lx\n", hash);
    report("end");
}
