// A server that leaves /proc behind before its pools grow has them compressed all the same.
#include "case.h"
#include <sys/stat.h>

int main(void)
{
    int outside = open("/", O_PATH);
    CHECK(mkdir("jail", 0700) == 0);
    REQUIRE(chroot("jail") == 0);
    for (long i = 0; i < COUNT; i++)
        if (nodes[i] = new_node(i % 100), i)
            nodes[i - 1]->next = nodes[i];
    report("end");
    CHECK(fchdir(outside) == 0 && chroot(".") == 0);
}
