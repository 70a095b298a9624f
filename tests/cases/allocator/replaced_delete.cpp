// libstdc++'s sized delete calls the plain one, which this program replaces.
// flags: -fsized-deallocation
// expect: compressed
#include "case.h"
#include <new>

static volatile long deletions;

NOINLINE void operator delete(void *block) noexcept
{
    deletions = deletions + 1;
    free(block);
}

int main()
{
    node *head = nullptr;
    for (long i = 0; i < COUNT; i++)
        head = new node{head, i % 100, {}};
    witness(head, "after build");
    unsigned long hash = 0;
    while (head) {
        node *next = head->next;
        hash = mix(hash, head->value);
        delete head;
        head = next;
    }
    printf("%lx, %ld deletions\n", hash, deletions);
}
