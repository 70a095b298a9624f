// A field of node pointers later holds stack, global, mmap, large-block and code addresses.
// expect: compressed
#define FIELDS struct node *link;
#include "case.h"

static struct node global = {.value = 1001};

static void prepare(struct node *node, long i)
{
    node->link = nodes[i / 2];
}

int main(void)
{
    build(prepare);
    struct node local = {.value = 1002};
    struct node *mapped = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct node *large = calloc(1, 100000);
    mapped->value = 1003;
    large->value = 1004;
    struct node *foreign[] = {&local, &global, mapped, large};
    for (int kind = 0; kind < 4; kind++) {
        for (int i = kind; i < COUNT; i += kind < 2 ? 5000 : 7)
            nodes[i]->link = foreign[kind];
        unsigned long hash = 0;
        EACH(node)
            hash = mix(hash, node->link->value + (node->link == foreign[kind]));
        printf("%lx\n", hash);
    }
    nodes[9]->link = (struct node *)prepare;
    BARRIER();
    CHECK(nodes[9]->link == (struct node *)prepare);
    report("end");
}
