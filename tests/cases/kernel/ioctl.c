// expect: compressed
#define FIELDS int waiting;
#include "case.h"
#include <sys/ioctl.h>

int main(void)
{
    build(NULL);
    int ends[2];
    CHECK(pipe(ends) == 0 && write(ends[1], "12345", 5) == 5);
    CHECK(ioctl(ends[0], FIONREAD, &nodes[5000]->waiting) == 0);
    printf("%d\n", nodes[5000]->waiting);
    report("end");
}
