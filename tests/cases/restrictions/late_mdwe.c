// A program that sets PR_SET_MDWE for itself gets its own code back first.
// expect: wide
// reason: mdwe
#include "case.h"
#include <sys/prctl.h>

int main(void)
{
    build(NULL);
    REQUIRE(prctl(65, 1, 0, 0, 0) == 0);
    nodes[5000]->value = 1L << 40;
    report("end");
}
