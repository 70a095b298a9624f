// A pointer with few values takes one byte. More values join its palette, and too many widen the field.
// expect: widened
// fields: 16:palette:1 24:window:4 32:palette:1
// max-faults: 150
#define FIELDS const char *kind, *name, *owner;
#include "case.h"

static const char text[4096] = "some text";

static void prepare(struct node *node, long i)
{
    node->kind = i % 4 ? text + i % 4 : NULL;
    node->name = text + i % 2;
    node->owner = text;
}

static unsigned long places(void)
{
    unsigned long hash = 0;
    EACH(node)
        hash = mix(mix(mix(hash, node->kind ? node->kind - text : -1), node->name - text), node->owner - text);
    return hash;
}

int main(void)
{
    build(prepare);
    printf("%lx\n", places());
    /* Enough that some are not in their first place. */
    EACH(node)
        node->kind = node->value % 9 ? text + node->value % 60 * 64 : NULL;
    EACH(node)
        node->owner += node->value % 2;
    printf("%lx\n", places());
    for (long i = 0; i < COUNT; i++)
        nodes[i]->name = text + i % 4000;
    printf("%lx\n", places());
    report("end");
}
