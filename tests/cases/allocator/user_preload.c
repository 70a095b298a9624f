// The user's own preload still interposes, and the variable is as the user set it.
// library: preload.so -DLIBRARY
// env: LD_PRELOAD=./preload.so
// expect: compressed
#include "case.h"

#ifdef LIBRARY
long a64l(const char *node)
{
    return ((const struct node *)node)->next->value + 1000;
}
#else
int main(void)
{
    build(NULL);
    printf("%s %ld\n", getenv("LD_PRELOAD"), a64l((char *)nodes[5041]));
    report("end");
}
#endif
