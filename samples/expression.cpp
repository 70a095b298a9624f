// Evaluates a random expression of SIZE leaves: a class hierarchy with virtual calls and unique_ptr.
#include "sample.h"
#include <memory>

struct Expression {
    virtual ~Expression() = default;
    virtual uint64_t evaluate(const uint64_t *variables) const = 0;
};

using Operand = std::unique_ptr<Expression>;

class Constant : public Expression {
    int value;

public:
    explicit Constant(int value) : value(value) {}
    uint64_t evaluate(const uint64_t *) const override { return value; }
};

class Variable : public Expression {
    int slot;

public:
    explicit Variable(int slot) : slot(slot) {}
    uint64_t evaluate(const uint64_t *variables) const override { return variables[slot]; }
};

class Binary : public Expression {
    Operand left, right;
    virtual uint64_t apply(uint64_t a, uint64_t b) const = 0;

public:
    Binary(Operand left, Operand right) : left(std::move(left)), right(std::move(right)) {}
    uint64_t evaluate(const uint64_t *variables) const override
    {
        return apply(left->evaluate(variables), right->evaluate(variables));
    }
};

class Sum : public Binary {
    using Binary::Binary;
    uint64_t apply(uint64_t a, uint64_t b) const override { return a + b; }
};

class Difference : public Binary {
    using Binary::Binary;
    uint64_t apply(uint64_t a, uint64_t b) const override { return a - b; }
};

class Product : public Binary {
    using Binary::Binary;
    uint64_t apply(uint64_t a, uint64_t b) const override { return a * b; }
};

static Operand generate(int leaves, uint64_t &seed)
{
    uint32_t choice = next_random(&seed);
    if (leaves == 1) {
        if (choice % 2)
            return std::make_unique<Constant>(choice % 1000);
        return std::make_unique<Variable>(choice / 2 % 4);
    }
    int split = 1 + next_random(&seed) % (leaves - 1);
    Operand left = generate(split, seed);
    Operand right = generate(leaves - split, seed);
    switch (choice % 3) {
    case 0:
        return std::make_unique<Sum>(std::move(left), std::move(right));
    case 1:
        return std::make_unique<Difference>(std::move(left), std::move(right));
    default:
        return std::make_unique<Product>(std::move(left), std::move(right));
    }
}

int main(int argc, char **argv)
{
    uint64_t seed = 12;
    Operand expression = generate(size_argument(argc, argv, 2000000), seed);
    for (uint64_t x = 0; x < 10; x++) {
        const uint64_t variables[] = {x, x + 1, x * x, 7};
        printf("f(%" PRIu64 ") = %" PRIu64 "\n", x, expression->evaluate(variables));
    }
}
