/* Many sites that make one kind of object. `SITES_N(F, 1)` applies F to N different numbers. */
#pragma once
#include "witness.h"

struct item {
    struct item *next;
    long value, unused[14];
};

#define SITES_4(F, N) F(N##0) F(N##1) F(N##2) F(N##3)
#define SITES_16(F, N) SITES_4(F, N##0) SITES_4(F, N##1) SITES_4(F, N##2) SITES_4(F, N##3)
#define SITES_64(F, N) SITES_16(F, N##0) SITES_16(F, N##1) SITES_16(F, N##2) SITES_16(F, N##3)
#define SITES_256(F, N) SITES_64(F, N##0) SITES_64(F, N##1) SITES_64(F, N##2) SITES_64(F, N##3)

/* Stores to the new object, so that the function is no mere wrapper of calloc. The empty `asm` differs in
 * each, or the compiler would fold them into a few. */
#define DEFINE_SITE(N) \
    static NOINLINE struct item *make_##N(struct item *next) \
    { \
        struct item *item = calloc(1, sizeof *item); \
        item->next = next; \
        item->value = N % 101 + 1; \
        __asm__ volatile("" : : "i"(N)); \
        return OPAQUE(item); \
    }
#define NAME_SITE(N) make_##N,

static inline unsigned long sum(const struct item *item)
{
    unsigned long total = 0;
    for (; item; item = item->next)
        total = total * 3 + item->value;
    return total;
}
