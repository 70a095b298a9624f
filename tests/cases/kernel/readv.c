// Only the last iovec names a node, so a retry after a partial read would lose bytes.
// expect: compressed
#define FIELDS char text[16];
#include "case.h"
#include <sys/uio.h>

int main(void)
{
    build(NULL);
    int ends[2];
    char first[5] = "";
    CHECK(pipe(ends) == 0 && write(ends[1], "head and the tail", 18) == 18);
    struct iovec parts[] = {{first, 4}, {NULL, 0}, {nodes[5000]->text, 14}};
    CHECK(readv(ends[0], parts, 3) == 18);
    printf("%s|%s\n", first, nodes[5000]->text);
    report("end");
}
