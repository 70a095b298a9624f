// The products wrap round to the size of a node.
// flags: -fno-builtin
// expect: compressed
#include "case.h"

int main(void)
{
    build(NULL);
    size_t count = OPAQUE((1UL << 63) + sizeof(struct node) / 2);
    errno = 0;
    CHECK(calloc(count, 2) == NULL && errno == ENOMEM);
    errno = 0;
    CHECK(calloc(2, count) == NULL && errno == ENOMEM);
    errno = 0;
    CHECK(reallocarray(nodes[5000], count, 2) == NULL && errno == ENOMEM);
    report("end");
}
