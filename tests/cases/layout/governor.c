// A small pool whose every access takes the slow path is not worth keeping compressed.
// env: PTRPRESS_CLOCK=1
// expect: wide
#include "case.h"

int main(void)
{
    build(NULL);
    unsigned long hash = 0;
    for (int round = 0; round < 300; round++)
        for (int i = 0; i < COUNT; i++) {
            const long *from = &nodes[i]->value;
            long value;
            __asm__ volatile("lodsq" : "=a"(value), "+S"(from) : : "memory");
            hash = mix(hash, value);
        }
    printf("%lx\n", hash);
}
