// expect: compressed
#define FIELDS char text[16];
#include "case.h"

int main(void)
{
    setvbuf(stdout, NULL, _IONBF, 0);
    build(NULL);
    copy_bytes(nodes[5000]->text, "from a node\n", 12);
    witness(nodes[5000], "with the text");
    CHECK(fwrite(nodes[5000]->text, 1, 12, stdout) == 12);
    report("end");
}
