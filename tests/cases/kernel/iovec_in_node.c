// The iovec is in one compressed pool and the bytes that it names are in another.
// expect: compressed
// pools: 2
#include <sys/uio.h>
#define FIELDS struct iovec part;
#include "case.h"

int main(void)
{
    static long *words[COUNT];
    for (int i = 0; i < COUNT; i++) {
        words[i] = calloc(4, sizeof(long));
        words[i][0] = '\n' << 8 | ('a' + i % 26);
    }
    build(NULL);
    nodes[5000]->part.iov_base = words[7000];
    nodes[5000]->part.iov_len = 2;
    witness(words[7000], "the bytes");
    witness(nodes[5000], "the iovec");
    CHECK(writev(1, &nodes[5000]->part, 1) == 2);
    report("end");
}
