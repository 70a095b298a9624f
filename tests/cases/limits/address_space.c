// The same under a limit on address space.
// expect: wide
// reason: out-of-space
#define RESOURCE RLIMIT_AS
#include "data.c"
