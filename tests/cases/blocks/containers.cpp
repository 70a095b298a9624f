// new[] with a count before its cells, a vector that doubles, a deque, and an obstack of one kind of node.
// cells: 40
// cells: 56
// cells: 72
// expect: any-pool
#include "cells.h"
#include <algorithm>
#include <deque>
#include <obstack.h>
#include <vector>

#define obstack_chunk_alloc malloc
#define obstack_chunk_free free

static const char names[] = "abcdefgh";
static unsigned long hash;

template <int words> struct Node {
    const char *name = names;
    long value = 0;
    long unused[words - 2] = {};
};

struct Counted : Node<5> {
    ~Counted() { hash = mix(hash, value); }
};

int main()
{
    Counted *array = new Counted[OPAQUE((size_t)COUNT)];
    std::vector<Node<7>> vector;
    std::deque<Node<4>> deque;
    struct obstack stack;
    obstack_init(&stack);
    obstack_alignment_mask(&stack) = 7;
    std::vector<Node<9> *> stacked;
    for (long i = 0; i < COUNT; i++) {
        array[i].value = i % 700;
        vector.push_back({names + i % 8, i * 7919 % 1000, {}});
        deque.push_front({names + i % 7, i % 100, {}});
        stacked.push_back(new (obstack_alloc(&stack, sizeof(Node<9>))) Node<9>{names + i % 5, i % 90, {}});
    }
    vector.insert(vector.begin() + 5, 100, Node<7>());
    vector.erase(vector.begin() + 1000, vector.begin() + 1050);
    std::stable_sort(vector.begin(), vector.end(), [](auto &a, auto &b) { return a.value < b.value; });
    witness(&array[COUNT / 2], "in an array");
    witness(&vector[COUNT / 2], "in a vector");
    witness(&deque[COUNT / 2], "in a deque");
    witness(stacked[COUNT / 2], "in an obstack");
    for (long i = 0; i < COUNT; i++)
        hash = mix(hash, *vector[i].name + vector[i].value + *deque[i].name + deque[i].value + stacked[i]->value);
    delete[] array;
    obstack_free(&stack, nullptr);
    printf("%lx\n", hash);
}
