// libc's vector routines read past the end of the text, and of the node.
// flags: -fno-builtin
// expect: compressed
#define FIELDS char text[40];
#include "case.h"

int main(void)
{
    build(NULL);
    unsigned long hash = 0;
    for (int i = 0; i < COUNT; i++) {
        char *text = nodes[i]->text + i % 5, *previous = nodes[i ? i - 1 : 0]->text + (i ? i - 1 : 0) % 5;
        snprintf(text, 20, "node %d", i * 37);
        strcat(text, i % 2 ? "-odd" : "-even");
        hash = mix(hash, strlen(text) + strnlen(text, 7) + (strchr(text, '-') - text) + (strrchr(text, 'd') - text));
        hash = mix(hash, (strcmp(text, previous) > 0) + 2 * (strncasecmp(text, "NODE 1", 6) == 0));
        hash = mix(hash, strspn(text, "node ") + (strstr(text, "even") != NULL) + strtol(text + 5, NULL, 10));
    }
    char copy[40];
    printf("%lx %s\n", hash, strcpy(copy, nodes[5000]->text));
    report("end");
}
