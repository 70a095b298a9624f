// A pipe keeps the page of a node. Its chunk stays wide, and in use, until the node is freed.
// expect: compressed
#define FIELDS char text[16]; long count;
#include "case.h"
#include <sys/uio.h>

int main(void)
{
    build(NULL);
    report("before");
    int ends[2];
    char text[16] = {0};
    struct node *kept = nodes[5000];
    copy_bytes(kept->text, "first", 6);
    CHECK(pipe(ends) == 0 && vmsplice(ends[1], &(struct iovec){kept->text, 6}, 1, 0) == 6);
    EACH(node)
        __atomic_fetch_add(&node->count, node->value, __ATOMIC_RELAXED), node->value += 1000;
    copy_bytes(kept->text, "later", 6);
    CHECK(read(ends[0], text, 6) == 6);
    witness(nodes[COUNT / 2], "beside the chunk that is kept");
    printf("%s %ld\n", text, kept->next->count);
    nodes[4999]->next = kept->next;
    free(kept);
    report("freed");
    witness(nodes[5001], "once the node is freed");
}
