// A call that sleeps with a copy of a node's buffer is restarted, interrupted, jumped out of and cancelled.
// Handlers see its own arguments, and all that it has written.
// expect: compressed
#include "witness.h"
#include <time.h>
#define FIELDS char text[16]; struct timespec left;
#include "case.h"
#include <setjmp.h>
#include <sys/time.h>
#include <ucontext.h>

static int ends[2];
static sigjmp_buf out;
static volatile enum { RESTART, SLEEP, JUMP } way;
static volatile int is_seen;

static void handler(int signal, siginfo_t *info, void *context)
{
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    // The timer repeats, since it may come before the call does.
    int is_at_read = registers[REG_RAX] == SYS_read && registers[REG_RSI] == (greg_t)nodes[5000]->text;
    if (way == SLEEP && registers[REG_RAX] == -EINTR)
        is_seen = registers[REG_R10] == (greg_t)&nodes[5000]->left && nodes[5000]->left.tv_sec > 50;
    if (way == RESTART && is_at_read && !is_seen) {
        copy_bytes(nodes[9000]->text, "restarted", 10);
        is_seen = write(ends[1], nodes[9000]->text, 10) == 10;
    }
    if (way == JUMP && is_at_read)
        siglongjmp(out, 1);
}

static void *wait_for_ever(void *node)
{
    return (void *)read(ends[0], ((struct node *)node)->text, 16);
}

int main(void)
{
    build(NULL);
    struct node *node = nodes[5000];
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | SA_RESTART};
    CHECK(pipe(ends) == 0 && sigaction(SIGALRM, &action, NULL) == 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL) == 0);
    CHECK(read(ends[0], node->text, 16) == 10);
    printf("%s %d\n", node->text, is_seen);
    way = SLEEP, is_seen = 0;
    CHECK(clock_nanosleep(CLOCK_MONOTONIC, 0, &(struct timespec){100, 0}, &node->left) == EINTR);
    printf("%d\n", is_seen);
    way = JUMP;
    if (!sigsetjmp(out, 1))
        CHECK(read(ends[0], nodes[5000]->text, 16) == -2);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL) == 0);
    pthread_t thread = start_thread(wait_for_ever, (long)nodes[5000]);
    usleep(20000);
    CHECK(pthread_cancel(thread) == 0 && join_thread(thread) == (long)PTHREAD_CANCELED);
    witness(nodes[5000], "after the calls");
    puts(nodes[5000]->text);
    report("end");
}
