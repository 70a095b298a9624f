// expect: compressed
#include "case.h"

int main(void)
{
    build(NULL);
    const size_t sizes[] = {sizeof(struct node), 16, 17, sizeof(struct node) + 1, 1024, 1025, 300000};
    unsigned long hash = 0;
    for (int i = 5000; i < 5700; i++) {
        size_t size = sizes[i % 7];
        nodes[i]->unused[7] = i;
        struct node *moved = realloc(nodes[i], size);
        CHECK(moved && moved->next == nodes[i + 1]);
        hash = mix_bytes(hash, &moved->value, (size < sizeof *moved ? size : sizeof *moved) - 8);
        if (size > sizeof *moved)
            ((volatile char *)moved)[size - 1] = 1;
        moved = realloc(moved, 16);
        hash = mix(hash, moved->value);
        CHECK(realloc(moved, 0) == NULL);
    }
    nodes[4999]->next = nodes[5700];
    free(OPAQUE(realloc(OPAQUE((char *)NULL), 24)));
    printf("%lx\n", hash);
    report("end");
}
