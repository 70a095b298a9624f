// The child shares the parent's memory: it reads nodes, and its misfit is the parent's too.
// expect: compressed
#include "case.h"

int main(void)
{
    build(NULL);
    pid_t child = vfork();
    if (child == 0) {
        nodes[5000]->value = nodes[5007]->next->value + (1L << 40);
        execl("/bin/sh", "sh", "-c", "echo child; exit 3", (char *)NULL);
        _exit(1);
    }
    printf("%x\n", wait_for(child));
    nodes[6000]->unused[7] = 1;
    report("parent");
}
