// Children start with the program's mask, dispositions and descriptors, and the pool is none of their business.
// expect: compressed
#include "case.h"

int main(void)
{
    build(NULL);
    printf("%x\n", system("ls /proc/self/fd; echo \"[$LD_PRELOAD]\"; exit 5"));
    signal(SIGSEGV, SIG_IGN);
    FILE *child = popen("kill -SEGV $$; echo ignored", "r");
    char line[32] = "";
    CHECK(fgets(line, sizeof line, child));
    printf("%s%x\n", line, pclose(child));
    nodes[6000]->unused[7] = 1;
    report("parent");
}
