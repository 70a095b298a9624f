// The recursion takes nine tenths of the stack at its native frame size, and a misfit comes at the bottom.
// expect: widened
#include "case.h"

enum { STACK = 4 << 20 };
static char *deepest;

static NOINLINE long descend(struct node *node, long depth)
{
    if (depth == 0) {
        deepest = __builtin_frame_address(0);
        return 0;
    }
    long below = OPAQUE(descend(node->next ?: nodes[0], depth - 1));
    if (depth == 1 && !node->unused[1])
        node->unused[0] = below + (1L << 40);
    return below + node->value;
}

static void *run(void *depth)
{
    return (void *)descend(nodes[0], (long)depth);
}

int main(void)
{
    /* Measured on a node outside the pool, before anything is emitted. */
    static struct node loop = {.next = &loop, .unused = {0, 1}};
    descend(OPAQUE(&loop), OPAQUE(1));
    char *shallow = deepest;
    descend(OPAQUE(&loop), OPAQUE(2));
    long frame = shallow - deepest;

    build(NULL);
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK);
    CHECK(pthread_create(&thread, &attributes, run, (void *)(STACK / 10 * 9 / frame)) == 0);
    printf("%ld\n", join_thread(thread));
    report("end");
}
