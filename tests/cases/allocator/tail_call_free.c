// `free` as a function's last jump, on objects of the pool and on others.
// expect: compressed
// emits: bts
#include "case.h"

static long dropped;

static NOINLINE void drop(struct node *node)
{
    dropped += node->value;
    free(node);
}

int main(void)
{
    build(NULL);
    for (long round = 0; round < 5; round++) {
        for (long i = round; i < COUNT; i += round + 2) {
            drop(nodes[i]);
            nodes[i] = i % 500 ? new_node(i % 90) : calloc(30, sizeof(struct node));
        }
    }
    unsigned long hash = 0;
    for (long i = 0; i < COUNT; i++)
        hash = mix(hash, nodes[i]->value);
    printf("%ld %lx\n", dropped, hash);
}
