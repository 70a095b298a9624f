// gcc sees which registers `peek` leaves alone, and keeps values in caller-saved ones across the call.
// compiler: gcc
// flags: -O2 -fipa-ra
// expect: compressed
#include "case.h"

static NOINLINE long peek(const struct node *node)
{
    return node->next->value;
}

int main(void)
{
    build(NULL);
    unsigned long a = 1, b = 2, c = 3, d = 4, e = 5, f = 6, g = 7, h = 8, j = 9, k = 10, l = 11;
    double real = 0.5;
    for (int i = 0; i + 1 < COUNT; i++) {
        a += peek(nodes[i]);
        b ^= a, c += b, d ^= c, e += d, f ^= e, g += f, h ^= g, j += h, k ^= j, l += k;
        real += l & 7;
    }
    printf("%lx %a\n", a + b + c + d + e + f + g + h + j + k + l, real);
}
