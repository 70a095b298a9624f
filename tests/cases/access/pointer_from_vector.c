// Pointers that go through a vector register are foreseen, so a chain of such loads faults once.
// expect: compressed
// max-faults: 12
#include "case.h"

static NOINLINE long twenty_further(const struct node *node)
{
    __asm__ volatile(".rept 10\n"
                     "movdqu (%0), %%xmm0; movq %%xmm0, %0\n"
                     "movups (%0), %%xmm1; movq %%xmm1, %0\n"
                     ".endr"
                     : "+r"(node)
                     :
                     : "xmm0", "xmm1", "memory");
    return node->value;
}

int main(void)
{
    build(NULL);
    unsigned long hash = 0;
    for (int i = 0; i < COUNT - 20; i++)
        hash = mix(hash, twenty_further(nodes[i]));
    printf("%lx\n", hash);
}
