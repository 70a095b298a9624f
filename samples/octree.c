/* Sorts SIZE bodies into a Barnes-Hut octree and sums the gravity on a sample of them. Link with -lm. */
#include "sample.h"
#include <math.h>

#define OPENING_ANGLE 0.6f

struct body {
    struct body *next;
    float position[3];
    float mass;
};

/* A leaf holds a list of bodies, which is longer than one only at the greatest depth. */
struct cell {
    struct cell *children[8];
    struct body *bodies;
    float centre_of_mass[3];
    float mass;
};

static struct cell *new_leaf(struct body *body)
{
    struct cell *cell = xmalloc(sizeof *cell);
    *cell = (struct cell){.bodies = body};
    return cell;
}

static int octant(const struct body *body, int depth)
{
    int octant = 0;
    for (int axis = 0; axis < 3; axis++)
        octant |= ((int)(body->position[axis] * (2 << depth)) & 1) << axis;
    return octant;
}

static void insert(struct cell *cell, struct body *body)
{
    for (int depth = 0; depth < 20; depth++) {
        if (cell->bodies) {
            cell->children[octant(cell->bodies, depth)] = new_leaf(cell->bodies);
            cell->bodies = NULL;
        }
        int i = octant(body, depth);
        if (!cell->children[i]) {
            cell->children[i] = new_leaf(body);
            return;
        }
        cell = cell->children[i];
    }
    body->next = cell->bodies;
    cell->bodies = body;
}

static void weigh(struct cell *cell)
{
    float mass = 0, moment[3] = {0, 0, 0};
    for (const struct body *body = cell->bodies; body; body = body->next) {
        mass += body->mass;
        for (int axis = 0; axis < 3; axis++)
            moment[axis] += body->mass * body->position[axis];
    }
    for (int i = 0; i < 8; i++) {
        struct cell *child = cell->children[i];
        if (!child)
            continue;
        weigh(child);
        mass += child->mass;
        for (int axis = 0; axis < 3; axis++)
            moment[axis] += child->mass * child->centre_of_mass[axis];
    }
    cell->mass = mass;
    for (int axis = 0; axis < 3; axis++)
        cell->centre_of_mass[axis] = moment[axis] / mass;
}

static double potential(const struct cell *cell, const float *at, float width)
{
    float squared = 1e-6f;
    for (int axis = 0; axis < 3; axis++) {
        float offset = cell->centre_of_mass[axis] - at[axis];
        squared += offset * offset;
    }
    if (cell->bodies || width * width < OPENING_ANGLE * OPENING_ANGLE * squared)
        return -cell->mass / sqrtf(squared);
    double total = 0;
    for (int i = 0; i < 8; i++)
        if (cell->children[i])
            total += potential(cell->children[i], at, width / 2);
    return total;
}

int main(int argc, char **argv)
{
    int size = size_argument(argc, argv, 750000);
    struct body **bodies = xmalloc(size * sizeof *bodies);
    struct cell *root = new_leaf(NULL);
    uint64_t seed = 7;
    for (int i = 0; i < size; i++) {
        struct body *body = bodies[i] = xmalloc(sizeof *body);
        body->next = NULL;
        for (int axis = 0; axis < 3; axis++)
            body->position[axis] = (next_random(&seed) >> 8) / 16777216.0f;
        body->mass = 1 + next_random(&seed) % 1000 / 1000.0f;
        insert(root, body);
    }
    weigh(root);

    double energy = 0;
    for (int i = 0; i < size; i += 32)
        energy += bodies[i]->mass * potential(root, bodies[i]->position, 1);
    printf("mass %.4g, energy of the sampled bodies %.4g\n", root->mass, energy);
    return 0;
}
