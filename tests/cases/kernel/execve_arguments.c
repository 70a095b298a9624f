// expect: no-stats
#define FIELDS char text[16];
#include "case.h"

int main(void)
{
    build(NULL);
    copy_bytes(nodes[5000]->text, "argument", 9);
    copy_bytes(nodes[6000]->text, "NAME=value", 11);
    witness(nodes[5000], "with the text");
    char *arguments[] = {"sh", "-c", "echo $0 $NAME", nodes[5000]->text, NULL};
    char *environment[] = {nodes[6000]->text, NULL};
    CHECK(execve("/bin/sh", arguments, environment) == 0);
}
