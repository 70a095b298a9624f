// The break grows by gigabytes, before and after code is emitted near the program. A randomised
// break may start above all that could be in its way.
// confine: no-aslr
#include "case.h"

int main(void)
{
    CHECK(sbrk(4096) != (void *)-1);
    build(NULL);
    report("before");
    for (int i = 0; i < 20; i++) {
        char *added = sbrk(256 << 20);
        CHECK(added != (void *)-1);
        added[0] = added[(256 << 20) - 1] = 1;
    }
    nodes[5000]->value = 1L << 40;
    report("end");
}
