/* Finds the minimum spanning tree of a graph of SIZE vertices with linked edges, by Boruvka's method. */
#include "sample.h"

#define EDGES_PER_VERTEX 4

struct edge {
    struct edge *next;
    struct vertex *to;
    int weight;
};

struct vertex {
    struct vertex *next;
    struct edge *edges;
    struct vertex *leader;
    struct edge *cheapest;
    int members;
};

static void add_edge(struct vertex *from, struct vertex *to, int weight)
{
    struct edge *edge = xmalloc(sizeof *edge);
    edge->to = to;
    edge->weight = weight;
    edge->next = from->edges;
    from->edges = edge;
}

static struct vertex *make_graph(int size)
{
    struct vertex **vertices = xmalloc(size * sizeof *vertices);
    uint64_t seed = 6;
    int serial = 0;
    for (int i = 0; i < size; i++) {
        struct vertex *vertex = vertices[i] = xmalloc(sizeof *vertex);
        *vertex = (struct vertex){.next = i ? vertices[i - 1] : NULL, .leader = vertex, .members = 1};
        for (int j = 0; i > 0 && j < EDGES_PER_VERTEX; j++) {
            struct vertex *other = vertices[i - 1 - next_random(&seed) % (i < 20000 ? i : 20000)];
            /* An odd multiplier keeps the weights distinct, which the method needs. */
            int weight = ++serial * 2654435761u & 0x7fffffff;
            add_edge(vertex, other, weight);
            add_edge(other, vertex, weight);
        }
    }
    struct vertex *graph = vertices[size - 1];
    free(vertices);
    return graph;
}

static struct vertex *leader_of(struct vertex *vertex)
{
    while (vertex->leader != vertex) {
        vertex->leader = vertex->leader->leader;
        vertex = vertex->leader;
    }
    return vertex;
}

static void find_cheapest_edges(struct vertex *graph)
{
    for (struct vertex *vertex = graph; vertex; vertex = vertex->next) {
        struct vertex *leader = leader_of(vertex);
        for (struct edge *edge = vertex->edges; edge; edge = edge->next)
            if ((!leader->cheapest || edge->weight < leader->cheapest->weight) && leader_of(edge->to) != leader)
                leader->cheapest = edge;
    }
}

static int merge_components(struct vertex *graph, uint64_t *weight)
{
    int merged = 0;
    for (struct vertex *vertex = graph; vertex; vertex = vertex->next) {
        struct edge *edge = vertex->cheapest;
        if (!edge)
            continue;
        vertex->cheapest = NULL;
        struct vertex *big = leader_of(vertex), *small = leader_of(edge->to);
        if (big == small)
            continue;
        if (big->members < small->members) {
            struct vertex *swap = big;
            big = small;
            small = swap;
        }
        small->leader = big;
        big->members += small->members;
        *weight += edge->weight;
        merged++;
    }
    return merged;
}

int main(int argc, char **argv)
{
    int components = size_argument(argc, argv, 400000);
    struct vertex *graph = make_graph(components);
    uint64_t weight = 0;
    while (components > 1) {
        find_cheapest_edges(graph);
        components -= merge_components(graph, &weight);
        printf("%d components, weight %" PRIu64 "\n", components, weight);
    }
    return 0;
}
