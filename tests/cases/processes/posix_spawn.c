// The child reads its path and arguments from nodes, with signals blocked and handlers reset.
// expect: compressed
#define FIELDS char text[16]; char *arguments[4];
#include "case.h"
#include <spawn.h>

int main(void)
{
    build(NULL);
    copy_bytes(nodes[5000]->text, "sh", 3);
    copy_bytes(nodes[6000]->text, "echo spawned", 13);
    char **arguments = nodes[7000]->arguments;
    arguments[0] = nodes[5000]->text;
    arguments[1] = "-c";
    arguments[2] = nodes[6000]->text;
    witness(nodes[5000], "with the arguments");
    pid_t child;
    CHECK(posix_spawnp(&child, arguments[0], NULL, NULL, arguments, environ) == 0);
    printf("%x\n", wait_for(child));
    report("parent");
}
