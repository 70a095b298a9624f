// expect: compressed
#define FIELDS char text[16];
#include "case.h"

static void prepare(struct node *node, long i)
{
    node->text[0] = 'a' + i % 26;
    node->text[1] = '\n';
}

int main(void)
{
    build(prepare);
    for (int i = 5000; i < 5030; i++)
        CHECK(write(1, nodes[i]->text, 2) == 2);
    report("end");
}
