// Over a thousand sites earn a pool each before the one that makes most of the heap comes.
// options: --threshold 4M
// expect: compressed
#include "sites.h"

#define EARLY_SITES(F) SITES_256(F, 1) SITES_256(F, 2) SITES_256(F, 3) SITES_256(F, 4) SITES_64(F, 5)
EARLY_SITES(DEFINE_SITE)
DEFINE_SITE(6)
static struct item *(*const makers[])(struct item *) = {EARLY_SITES(NAME_SITE)};

int main(void)
{
    unsigned long total = 0;
    for (size_t site = 0; site < sizeof makers / sizeof *makers; site++)
        for (int i = 0; i < 140; i++) {
            struct item *item = OPAQUE(makers[site])(NULL);
            total += item->value;
            free(item);
        }
    struct item *list = NULL;
    for (int i = 0; i < 100000; i++)
        list = make_6(list);
    witness(list, "the late site");
    printf("%lx %lx\n", total, sum(list));
}
