// Forwards, backwards, overlapping, with a count of zero, and stopping early.
// expect: compressed
#include "vector.h"

#define STRING(instruction, to, from, count, pattern) ({ \
    const void *di = (to), *si = (from); \
    unsigned long cx = (count), ax = (pattern); \
    unsigned char equal; \
    __asm__ volatile("cmp %%eax, %%eax;" instruction "; sete %4" \
                     : "+D"(di), "+S"(si), "+c"(cx), "+a"(ax), "=q"(equal) : : "memory", "cc"); \
    mix(mix(mix((char *)di - (char *)(to), (char *)si - (char *)(from)), cx), ax + equal); })

int main(void)
{
    build(prepare);
    unsigned long hash = 0;
    for (int i = 1; i < COUNT; i++) {
        struct node *node = nodes[i], *previous = nodes[i - 1], copy;
        hash += STRING("rep movsq", &copy, node, sizeof copy / 8, 0);
        hash += STRING("rep stosq", node, node, sizeof copy / 8, 0);
        hash += STRING("rep movsq", node, &copy, sizeof copy / 8, 0);
        if (i % 400)
            continue;
        hash += STRING("rep movsb", (char *)&node->negative + 1, &node->negative, i / 400 % 20, 0);
        hash += STRING("std; rep movsl; cld", node->pair, previous->pair, 5, 0);
        hash += STRING("rep stosw", &node->zero, node, 3, i);
        hash += STRING("repe cmpsb", &node->constant, &previous->constant, 32, 0);
        hash += STRING("repne scasb", &previous->negative, node, 40, 99);
        hash += STRING("lodsq", node, &node->raw, 0, 0);
    }
    printf("%lx\n", hash);
    report_fields();
}
