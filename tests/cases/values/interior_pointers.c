// An intrusive list, pointers to single fields, and pointers just past a node's end.
// expect: compressed
struct hook { struct hook *next; };
#define FIELDS struct hook hook; long *field; struct node *end;
#include "case.h"

int main(void)
{
    build(NULL);
    for (int i = 0; i < COUNT; i++) {
        nodes[i]->hook.next = i ? &nodes[i - 1]->hook : NULL;
        nodes[i]->field = i % 3 ? &nodes[i / 2]->value : &nodes[i / 2]->unused[i % 8];
        nodes[i]->end = nodes[i / 5] + 1;
    }
    unsigned long hash = 0;
    for (struct hook *hook = OPAQUE(&nodes[COUNT - 1]->hook); hook; hook = hook->next) {
        struct node *node = (struct node *)((char *)hook - offsetof(struct node, hook));
        hash = mix(mix(hash, *node->field), node->end[-1].value++);
    }
    printf("%lx\n", hash);
    report("end");
}
