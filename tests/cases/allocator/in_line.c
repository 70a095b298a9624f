// A queue that grows and shrinks by uneven steps, so that groups fill, empty and are used again.
// expect: compressed
// emits: tzcnt
// emits: bts
#include "case.h"

int main(void)
{
    struct node *head = NULL;
    unsigned long hash = 0;
    long length = 0;
    for (long round = 0; round < 60; round++) {
        for (long i = 0; i < 3000 + round * 37 % 500; i++, length++) {
            /* Now and then the site asks for another size. */
            struct node *node = malloc(OPAQUE(i % 1000 == 999 ? 2 * sizeof *node : sizeof *node));
            CHECK(node);
            node->value = i % 100;
            node->next = head;
            head = node;
        }
        for (struct node *node = head; node && node->next; node = node->next) {
            struct node *victim = node->next;
            hash = mix(hash, victim->value);
            if (victim->value % 7 > round % 5)
                continue;
            node->next = victim->next;
            free(victim);
            length--;
        }
    }
    witness(head->next->next, "after the churn");
    while (head) {
        struct node *next = head->next;
        hash = mix(hash, head->value);
        free(head);
        head = next;
        length--;
    }
    printf("%lx, %ld left\n", hash, length);
}
