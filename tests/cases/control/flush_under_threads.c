// So many functions touch the list that their code is given back, while other threads are deep in a
// recursion through it, or asleep.
#include "sites.h"
#include "case.h"

#define DEFINE_READER(N) static long read_##N(const struct node *node) { return node->value ^ N; }
#define NAME_READER(N) read_##N,
SITES_256(DEFINE_READER, 1) SITES_256(DEFINE_READER, 2) SITES_256(DEFINE_READER, 3)
static long (*const readers[])(const struct node *) = {
    SITES_256(NAME_READER, 1) SITES_256(NAME_READER, 2) SITES_256(NAME_READER, 3)};

static int is_done;

static NOINLINE unsigned long descend(const struct node *node, int depth)
{
    return depth ? mix(descend(node->next, depth - 1), node->value) : 0;
}

static void *recurse(void *sleeps)
{
    unsigned long first = descend(OPAQUE(nodes[0]), 500);
    while (!__atomic_load_n(&is_done, __ATOMIC_RELAXED)) {
        CHECK(descend(OPAQUE(nodes[0]), 500) == first);
        if (sleeps)
            usleep(1000);
    }
    return NULL;
}

int main(void)
{
    build(NULL);
    pthread_t threads[] = {start_thread(recurse, 0), start_thread(recurse, 1)};
    unsigned long hash = 0;
    for (int i = 0; i < COUNT; i++)
        hash = mix(hash, OPAQUE(readers[i % 768])(nodes[i]));
    __atomic_store_n(&is_done, 1, __ATOMIC_RELAXED);
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
    printf("%lx\n", hash);
    report("end");
}
