// An expansion converts only the chunks that are touched, by the program or by the kernel.
// expect: wide
// reason: instruction
#include "case.h"

int main(void)
{
    build(NULL);
    unsigned char bit;
    __asm__ volatile("btq %2, %1; setc %0" : "=r"(bit) : "m"(nodes[3]->value), "r"(OPAQUE(1L)) : "cc");
    witness(nodes[COUNT / 2], "after an expansion elsewhere");
    CHECK(write(1, &nodes[15065]->value, 1) == 1);
    witness(nodes[COUNT / 2], "after a write from elsewhere");
    for (int i = 0; i < COUNT; i++)
        CHECK(new_node(i)->value == i);
    witness(nodes[COUNT / 2], "after growing");
    printf(" %d\n", bit);
    report("end");
}
