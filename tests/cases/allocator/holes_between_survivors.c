// Each of twelve sites fills 10 MB and keeps one object in forty. The next site has to use the holes.
// expect: compressed
// peak: native
#define COUNT 400000
#include "case.h"

struct item {
    struct item *next;
    unsigned long noise[7];
};

enum { ITEMS = 160000 };
static struct item *items[ITEMS], *kept;
static unsigned long noise = 1;

static NOINLINE void fill(struct item *item, long i)
{
    for (int word = 0; word < 7; word++)
        item->noise[word] = noise = mix(noise, i);
    item->next = NULL;
    items[i] = item;
}

static NOINLINE void thin_out(void)
{
    for (long i = 0; i < ITEMS; i++)
        if (i % 40)
            free(items[i]);
        else
            items[i]->next = kept, kept = items[i];
}

#define PHASE \
    for (long i = 0; i < ITEMS; i++) \
        fill(malloc(sizeof(struct item)), i); \
    thin_out();

int main(void)
{
    build(NULL);
    PHASE PHASE PHASE PHASE PHASE PHASE PHASE PHASE PHASE PHASE PHASE PHASE
    unsigned long hash = 0;
    for (struct item *item = kept; item; item = item->next)
        hash = mix(hash, item->noise[0] ^ item->noise[6]);
    printf("%lx\n", hash);
    report("end");
}
