// Where the kernel will not move the break, a position-independent program's is still left free.
// confine: no-set-mm no-aslr
// flags: -fPIE -pie
#include "large_break.c"
