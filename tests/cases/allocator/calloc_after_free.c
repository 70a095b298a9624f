// A reused record reads as zeros, even where the layout has a constant that is not zero.
// expect: compressed
#define FIELDS long magic; long negative;
#include "case.h"

static void prepare(struct node *node, long i)
{
    node->magic = 0x1234567890;
    node->negative = -1 - i % 5;
}

int main(void)
{
    build(prepare);
    for (int i = 1; i + 1 < COUNT; i += 2) {
        nodes[i - 1]->next = nodes[i + 1];
        free(nodes[i]);
    }
    for (int i = 0; i < COUNT; i++) {
        struct node *node = new_node(i);
        CHECK(!node->next && !node->magic && !node->negative);
    }
    EACH(node)
        CHECK(node->magic == 0x1234567890 && node->negative < 0);
    report("end");
}
