/* Multiplies vectors by a sparse matrix of SIZE cells, each linked along its row and its column. */
#include "sample.h"
#include <string.h>

#define CELLS_PER_ROW 16
#define MODULUS 1000003

struct cell {
    int row, column;
    double value;
    struct cell *right, *down;
};

struct matrix {
    int order;
    struct cell **rows, **columns;
};

static void add_cell(struct matrix *matrix, int row, int column, double value)
{
    struct cell *cell = xmalloc(sizeof *cell);
    cell->row = row;
    cell->column = column;
    cell->value = value;
    cell->right = matrix->rows[row];
    cell->down = matrix->columns[column];
    matrix->rows[row] = matrix->columns[column] = cell;
}

static void multiply(const struct matrix *matrix, const int *in, int *out)
{
    for (int row = 0; row < matrix->order; row++) {
        double total = 0;
        for (const struct cell *cell = matrix->rows[row]; cell; cell = cell->right)
            total += cell->value * in[cell->column];
        out[row] = (int64_t)total % MODULUS;
    }
}

static void multiply_transposed(const struct matrix *matrix, const int *in, int *out)
{
    for (int column = 0; column < matrix->order; column++) {
        double total = 0;
        for (const struct cell *cell = matrix->columns[column]; cell; cell = cell->down)
            total += cell->value * in[cell->row];
        out[column] = (int64_t)total % MODULUS;
    }
}

int main(int argc, char **argv)
{
    int size = size_argument(argc, argv, 2600000);
    int order = size / CELLS_PER_ROW + 1;
    struct matrix matrix = {order, xmalloc(order * sizeof(struct cell *)), xmalloc(order * sizeof(struct cell *))};
    int *x = xmalloc(order * sizeof *x), *y = xmalloc(order * sizeof *y);
    memset(matrix.rows, 0, order * sizeof *matrix.rows);
    memset(matrix.columns, 0, order * sizeof *matrix.columns);
    for (int i = 0; i < order; i++)
        x[i] = i % 100 + 1;

    /* A band around the diagonal. Eighths add up exactly, so every FPU gives the same sums. */
    uint64_t seed = 5;
    for (int i = 0; i < size; i++) {
        int row = i / CELLS_PER_ROW;
        int column = (row + next_random(&seed) % 4096) % order;
        add_cell(&matrix, row, column, next_random(&seed) % 8000 / 8.0);
    }

    for (int round = 0; round < 4; round++) {
        multiply(&matrix, x, y);
        multiply_transposed(&matrix, y, x);
        uint64_t checksum = 0;
        for (int i = 0; i < order; i++)
            checksum = checksum * 31 + x[i];
        printf("round %d: checksum %" PRIu64 "\n", round, checksum);
    }
    return 0;
}
