// Shells allocate between vfork and exec. The child's handlers would not be its parent's.
// expect: compressed
#include "case.h"

int main(void)
{
    pid_t child = vfork();
    if (child == 0) {
        for (int i = 0; i < COUNT; i++)
            OPAQUE(new_node(i));
        _exit(3);
    }
    printf("%d\n", wait_for(child));
    build(NULL);
    report("end");
}
