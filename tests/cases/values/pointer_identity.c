// Addresses keep their order, their differences and their printed form, also once their object is freed.
// expect: compressed
#define FIELDS struct node *link;
#include "case.h"

static void prepare(struct node *node, long i)
{
    node->link = nodes[i * 7919 % (i + 1)];
}

int main(void)
{
    build(prepare);
    for (long i = 0; i + 1 < COUNT; i++) {
        struct node *node = OPAQUE(nodes[i]), *link = nodes[i * 7919 % (i + 1)];
        CHECK((node->link < node->next) == (link < nodes[i + 1]));
        CHECK((char *)node->next - (char *)node->link == (char *)nodes[i + 1] - (char *)link);
    }
    char text[32];
    void *parsed;
    sprintf(text, "%p", (void *)nodes[5000]->next);
    CHECK(sscanf(text, "%p", &parsed) == 1);
    printf("%ld\n", ((struct node *)parsed)->value);

    uintptr_t address = OPAQUE((uintptr_t)nodes[COUNT - 1]);
    free(nodes[COUNT - 1]);
    nodes[7]->value = 1L << 50;
    CHECK((uintptr_t)OPAQUE(nodes[COUNT - 2])->next == address);
    nodes[COUNT - 2]->next = NULL;
    report("end");
}
