// fopen makes the system call inside libc, past any wrapper of `open`.
// expect: compressed
#define FIELDS char path[16];
#include "case.h"

int main(void)
{
    build(NULL);
    copy_bytes(nodes[5000]->path, "made", 5);
    witness(nodes[5000], "with the path");
    FILE *file = fopen(nodes[5000]->path, "w");
    CHECK(file && fputs("contents", file) >= 0 && fclose(file) == 0);
    char text[16] = "";
    CHECK(read(open(nodes[5000]->path, O_RDONLY), text, 15) == 8);
    puts(text);
    report("end");
}
