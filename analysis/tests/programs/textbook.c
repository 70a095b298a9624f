/* Structures from the textbooks, for scoring. Each has a size of its own. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct avl { int key, height; struct avl *child[2]; };

static int height(struct avl *t) { return t ? t->height : 0; }
static void fix(struct avl *t)
{
    int a = height(t->child[0]), b = height(t->child[1]);
    t->height = 1 + (a > b ? a : b);
}
static struct avl *avl_insert(struct avl *t, int key)
{
    if (!t) {
        t = calloc(1, sizeof *t);
        t->key = key;
        t->height = 1;
        return t;
    }
    int side = key > t->key;
    t->child[side] = avl_insert(t->child[side], key);
    fix(t);
    if (height(t->child[side]) > height(t->child[!side]) + 1) {
        struct avl *up = t->child[side];
        t->child[side] = up->child[!side];
        up->child[!side] = t;
        fix(t);
        fix(up);
        return up;
    }
    return t;
}

struct trie { struct trie *next[26]; long count; };

static void trie_add(struct trie *t, const char *word)
{
    for (; *word; word++) {
        struct trie **slot = &t->next[*word - 'a'];
        if (!*slot)
            *slot = calloc(1, sizeof **slot);
        t = *slot;
    }
    t->count++;
}
static long trie_total(const struct trie *t)
{
    long total = t->count;
    for (int i = 0; i < 26; i++)
        if (t->next[i])
            total += trie_total(t->next[i]);
    return total;
}

#define ORDER 6
struct btree { int used; long keys[ORDER - 1]; struct btree *children[ORDER]; };

static void btree_add(struct btree *t, long key)
{
    int i = t->used;
    if (i < ORDER - 1) {
        for (; i > 0 && t->keys[i - 1] > key; i--)
            t->keys[i] = t->keys[i - 1];
        t->keys[i] = key;
        t->used++;
        return;
    }
    for (i = 0; i < t->used && key > t->keys[i]; i++) {}
    if (!t->children[i])
        t->children[i] = calloc(1, sizeof *t);
    btree_add(t->children[i], key);
}

struct cached { char name[12]; unsigned hash; struct cached *chain, *newer, *older; char *text; };
struct cache { struct cached *buckets[64], *newest, *oldest; int count; };

static void cache_put(struct cache *cache, const char *name)
{
    struct cached *item = malloc(sizeof *item), **link;
    strcpy(item->name, name);
    item->hash = 0;
    for (const char *c = name; *c; c++)
        item->hash = item->hash * 31 + *c;
    item->text = strdup(name);
    item->chain = cache->buckets[item->hash % 64];
    cache->buckets[item->hash % 64] = item;
    item->newer = NULL;
    item->older = cache->newest;
    *(cache->newest ? &cache->newest->newer : &cache->oldest) = item;
    cache->newest = item;
    if (++cache->count <= 100)
        return;
    item = cache->oldest;
    cache->oldest = item->newer;
    cache->oldest->older = NULL;
    for (link = &cache->buckets[item->hash % 64]; *link != item; link = &(*link)->chain) {}
    *link = item->chain;
    cache->count--;
    free(item->text);
    free(item);
}

struct pairing { double key; struct pairing *child, *sibling; void *payload; };

static struct pairing *meld(struct pairing *a, struct pairing *b)
{
    if (!a || !b)
        return a ? a : b;
    if (b->key < a->key)
        return meld(b, a);
    b->sibling = a->child;
    a->child = b;
    return a;
}

struct cons { long value; struct cons *rest; };

static struct cons *merge(struct cons *a, struct cons *b)
{
    struct cons head, *tail = &head;
    while (a && b) {
        struct cons **least = a->value < b->value ? &a : &b;
        tail = tail->rest = *least;
        *least = (*least)->rest;
    }
    tail->rest = a ? a : b;
    return head.rest;
}

struct syntax { int kind; union { long number; struct { struct syntax *left, *right; } pair; } as; int line; long cost; };

static struct syntax *parse(int depth)
{
    struct syntax *node = malloc(sizeof *node);
    node->kind = depth ? 1 + rand() % 5 : 0;
    node->line = node->cost = depth;
    if (depth) {
        node->as.pair.left = parse(depth - 1);
        node->as.pair.right = parse(depth - 1);
    } else {
        node->as.number = rand();
    }
    return node;
}
static long evaluate(const struct syntax *n)
{
    switch (n->kind) {
    case 0: return n->as.number + n->line;
    case 1: return evaluate(n->as.pair.left) + evaluate(n->as.pair.right);
    case 2: return evaluate(n->as.pair.left) - evaluate(n->as.pair.right);
    case 3: return evaluate(n->as.pair.left) * n->cost;
    case 4: return evaluate(n->as.pair.right) ^ 5;
    default: return -evaluate(n->as.pair.left);
    }
}

int main(int argc, char **argv)
{
    struct avl *avl = NULL;
    struct trie *trie = calloc(1, sizeof *trie);
    struct btree *btree = calloc(1, sizeof *btree);
    struct cache *cache = calloc(1, sizeof *cache);
    struct pairing *heap = NULL;
    struct cons *sorted = NULL;
    for (int i = 0; i < argc * 1000; i++) {
        char word[4] = {'a' + rand() % 26, 'a' + rand() % 26, 'a' + rand() % 26, 0};
        avl = avl_insert(avl, rand());
        trie_add(trie, word);
        btree_add(btree, rand());
        cache_put(cache, word);
        struct pairing *single = calloc(1, sizeof *single);
        single->key = rand() / 9.0;
        single->payload = avl;
        heap = meld(heap, single);
        struct cons *cell = calloc(1, sizeof *cell);
        cell->value = rand();
        sorted = merge(sorted, cell);
    }
    printf("%s %d %ld %d %s\n", argv[0], avl->height, trie_total(trie), btree->used, cache->oldest->name);
    printf("%f %ld %ld\n", heap->child->sibling->key, sorted->value, evaluate(parse(argc + 5)));
    return 0;
}
