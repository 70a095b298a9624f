// The kernel finds the node's address in shared memory, not in any system call's arguments.
// expect: wide
#define FIELDS char text[16];
#include "case.h"
#include <linux/io_uring.h>

int main(void)
{
    build(NULL);
    struct io_uring_params layout = {0};
    int ring = syscall(SYS_io_uring_setup, 4, &layout), ends[2];
    REQUIRE(ring >= 0 && layout.features & IORING_FEAT_SINGLE_MMAP);
    char *queues = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    struct io_uring_sqe *entries = mmap(NULL, 4 * sizeof *entries, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
    CHECK(queues != MAP_FAILED && entries != MAP_FAILED);
    CHECK(pipe(ends) == 0 && write(ends[1], "by the ring", 12) == 12);

    entries[0] = (struct io_uring_sqe){.opcode = IORING_OP_READ, .fd = ends[0], .addr = (uintptr_t)nodes[5000]->text, .len = 16};
    *(unsigned *)(queues + layout.sq_off.array) = 0;
    __atomic_store_n((unsigned *)(queues + layout.sq_off.tail), 1, __ATOMIC_RELEASE);
    CHECK(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0L) == 1);
    printf("%d %s\n", ((struct io_uring_cqe *)(queues + layout.cq_off.cqes))->res, nodes[5000]->text);
    report("end");
}
