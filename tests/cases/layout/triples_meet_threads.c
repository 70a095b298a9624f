// A field of 3 bytes takes two stores, so it has 4 before another thread could see half of a value.
// expect: compressed
// fields: 0:index:4 16:narrow:4
#define FIELDS volatile long stamp;
#include "case.h"

enum { FIRST = 0x00ffff, SECOND = 0xff0000 };

static void prepare(struct node *node, long i) { node->stamp = i % 2 ? FIRST : SECOND; }

static void *flip(void *rounds)
{
    for (long round = 0; round < (long)rounds; round++)
        nodes[7]->stamp = round % 2 ? FIRST : SECOND;
    return NULL;
}

int main(void)
{
    build(prepare);
    pthread_t thread = start_thread(flip, 300000);
    for (long round = 0; round < 300000; round++) {
        long stamp = nodes[7]->stamp;
        CHECK(stamp == FIRST || stamp == SECOND);
    }
    join_thread(thread);
    report("end");
}
