// Each text is made in a large buffer and then cut to size, which a pool cannot reuse.
// expect: compressed
// peak: native
#define COUNT 300000
#include "case.h"

static char *texts[COUNT / 3];

int main(void)
{
    build(NULL);
    unsigned long hash = 0;
    for (int i = 0; i < COUNT / 3; i++) {
        char *buffer = OPAQUE(malloc(800));
        /* Zeros would be compressed away, and hide the waste. */
        for (int word = 0; word < 100; word++)
            ((unsigned long *)buffer)[word] = hash = mix(hash, word);
        BARRIER();
        int length = 1 + i % 23;
        memset(buffer, 'a' + i % 26, length);
        buffer[length] = 0;
        texts[i] = realloc(buffer, length + 1);
        CHECK(texts[i] == OPAQUE(buffer));
    }
    for (int i = 0; i < COUNT / 3; i++)
        hash = mix(mix(hash, strlen(texts[i])), texts[i][0]);
    printf("%lx\n", hash);
    report("end");
}
