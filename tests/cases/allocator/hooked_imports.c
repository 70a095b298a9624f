// A profiler redirects the GOT entries of malloc and free in the middle of a hot loop.
// flags: -fno-plt -fno-builtin -Wl,-z,norelro
// expect: compressed
#include "case.h"

#define SLOT(name) ({ void **slot; __asm__("lea " #name "@GOTPCREL(%%rip), %0" : "=r"(slot)); slot; })

static void *(*real_malloc)(size_t);
static void (*real_free)(void *);
static volatile long calls;

static void *counting_malloc(size_t size)
{
    calls++;
    return real_malloc(size);
}

static void counting_free(void *block)
{
    calls++;
    real_free(block);
}

int main(void)
{
    struct node *head = NULL;
    real_malloc = *SLOT(malloc), real_free = *SLOT(free);
    for (long i = 0; i < 5 * COUNT; i++) {
        struct node *node = malloc(sizeof *node);
        node->value = i % 100;
        node->next = head;
        head = node;
        if (i % 3 == 2) {
            struct node *victim = node->next;
            node->next = victim->next;
            free(victim);
        }
        if (i == 4 * COUNT + 7) {
            *(void *volatile *)SLOT(malloc) = counting_malloc;
            *(void *volatile *)SLOT(free) = counting_free;
        }
    }
    printf("%ld calls\n", calls);
}
