// expect: compressed
// emits: prefetcht0
#include "witness.h"

struct entry {
    const char *key;
    struct entry *left, *right;
    long uses;
};

enum { KEYS = 20000 };
static char keys[KEYS][8];
/* A child that is no object, as well as the null ones. */
static struct entry last = {"~", NULL, NULL, 0};

static NOINLINE struct entry *find(struct entry *entry, const char *key)
{
    for (;;) {
        int order = strcmp(key, entry->key);
        struct entry *child = order < 0 ? entry->left : entry->right;
        if (order == 0 || !child)
            return entry;
        entry = child;
    }
}

int main(void)
{
    struct entry *root = NULL;
    for (unsigned i = 0; i < KEYS; i++) {
        snprintf(keys[i], sizeof keys[i], "%u", (i * 7919 + 5000) % 20011);
        struct entry *entry = calloc(1, sizeof *entry);
        CHECK(entry);
        entry->key = keys[i];
        if (!root) {
            root = entry;
            continue;
        }
        struct entry *parent = find(root, keys[i]);
        *(strcmp(keys[i], parent->key) < 0 ? &parent->left : &parent->right) = entry;
    }
    witness(root, "after build");
    find(root, last.key)->right = &last;
    long sum = 0;
    for (unsigned i = 0; i < 5 * KEYS; i++)
        sum += ++find(root, i % 100 ? keys[i * 31 % KEYS] : last.key)->uses;
    printf("%ld %ld\n", sum, last.uses);
}
