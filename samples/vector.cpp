// Grows a std::vector of SIZE nodes that name each other by position, as a forest of disjoint sets.
#include "sample.h"
#include <cstddef>
#include <vector>

namespace {

struct Kind {
    const char *name;
    long weight;
};

const Kind kinds[] = {{"ore", 5}, {"sand", 2}, {"clay", 3}};

struct Node {
    std::size_t parent;
    std::size_t rank;
    const Kind *kind;
    long weight;
};

std::size_t find(std::vector<Node> &nodes, std::size_t at)
{
    while (nodes[at].parent != at) {
        nodes[at].parent = nodes[nodes[at].parent].parent;
        at = nodes[at].parent;
    }
    return at;
}

void unite(std::vector<Node> &nodes, std::size_t first, std::size_t second)
{
    first = find(nodes, first);
    second = find(nodes, second);
    if (first == second)
        return;
    if (nodes[first].rank < nodes[second].rank)
        std::swap(first, second);
    nodes[second].parent = first;
    nodes[first].rank += nodes[first].rank == nodes[second].rank;
    nodes[first].weight += nodes[second].weight;
}

} // namespace

int main(int argc, char **argv)
{
    std::size_t size = size_argument(argc, argv, 6000000);
    std::vector<Node> nodes;
    uint64_t seed = 17;
    for (std::size_t i = 0; i < size; i++) {
        const Kind *kind = &kinds[next_random(&seed) % 3];
        nodes.push_back({i, 0, kind, kind->weight});
        if (i % 3 == 0)
            unite(nodes, i, next_random(&seed) % nodes.size());
    }

    for (int round = 0; round < 4; round++) {
        for (std::size_t i = 0; i < size / 4; i++)
            unite(nodes, next_random(&seed) % size, next_random(&seed) % size);
        std::size_t sets = 0, heaviest = find(nodes, 0);
        for (std::size_t i = 0; i < size; i++) {
            sets += nodes[i].parent == i;
            if (nodes[i].weight > nodes[heaviest].weight)
                heaviest = i;
        }
        printf("%zu sets, the heaviest of %s weighs %ld\n", sets, nodes[heaviest].kind->name, nodes[heaviest].weight);
    }
}
