// 64 sites make 512 KB each, far below the threshold. Their pools have one shape, and become one.
// options: --threshold 4M
// expect: compressed
// peak: native
#include "sites.h"

SITES_64(DEFINE_SITE, 1)
static struct item *(*const makers[])(struct item *) = {SITES_64(NAME_SITE, 1)};

int main(void)
{
    static struct item *lists[64];
    for (int site = 0; site < 64; site++)
        for (int i = 0; i < 4000; i++)
            lists[site] = OPAQUE(makers[site])(lists[site]);
    witness(lists[63], "the last site");
    for (int site = 0; site < 64; site++)
        printf("%lx\n", sum(lists[site]));
}
