// expect: compressed
#define FIELDS char text[16];
#include "case.h"

int main(void)
{
    build(NULL);
    int ends[2];
    CHECK(pipe(ends) == 0 && write(ends[1], "fifteen letters", 16) == 16);
    CHECK(read(ends[0], nodes[5000]->text, 16) == 16);
    puts(nodes[5000]->text);
    report("end");
}
