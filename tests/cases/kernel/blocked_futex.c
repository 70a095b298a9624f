// A thread waits on a futex inside a gate while the gates' pool passes the threshold.
// expect: compressed
#include "case.h"
#include <linux/futex.h>

struct gate {
    struct gate *next;
    int open;
    long unused[6];
};

static struct gate *gates;

static NOINLINE void add_gates(int count)
{
    while (count--) {
        struct gate *gate = calloc(1, sizeof *gate);
        gate->next = gates;
        gates = gate;
    }
}

static void *wait_at(void *argument)
{
    struct gate *gate = argument;
    while (!__atomic_load_n(&gate->open, __ATOMIC_ACQUIRE))
        CHECK(syscall(SYS_futex, &gate->open, FUTEX_WAIT, 0, NULL) == 0 || errno == EAGAIN);
    return (void *)(long)gate->open;
}

int main(void)
{
    add_gates(OPAQUE(700));
    struct gate *gate = gates;
    pthread_t thread = start_thread(wait_at, (long)gate);
    usleep(50000);
    build(NULL);
    add_gates(OPAQUE(10000));
    __atomic_store_n(&gate->open, 42, __ATOMIC_RELEASE);
    CHECK(syscall(SYS_futex, &gate->open, FUTEX_WAKE, 1) >= 0);
    printf("%ld\n", join_thread(thread));
    report("end");
}
