// Runs a random program of about SIZE nodes, each of which executes itself by a virtual call.
#include "sample.h"
#include <array>

using Registers = std::array<uint64_t, 16>;

struct Node {
    Node *next = nullptr;
    virtual ~Node() = default;
    virtual uint64_t run(Registers &registers) const = 0;
};

static uint64_t run_all(const Node *first, Registers &registers)
{
    uint64_t last = 0;
    for (; first; first = first->next)
        last = first->run(registers);
    return last;
}

struct Load : Node {
    long slot, addend;
    Load(long slot, long addend) : slot(slot), addend(addend) {}
    uint64_t run(Registers &registers) const override { return registers[slot] + addend; }
};

struct Store : Node {
    long slot;
    Node *value;
    Store(long slot, Node *value) : slot(slot), value(value) {}
    uint64_t run(Registers &registers) const override { return registers[slot] ^= value->run(registers) * 31; }
};

struct Branch : Node {
    Node *condition, *then, *otherwise;
    Branch(Node *condition, Node *then, Node *otherwise) : condition(condition), then(then), otherwise(otherwise) {}
    uint64_t run(Registers &registers) const override
    {
        return run_all(condition->run(registers) >> 7 & 1 ? then : otherwise, registers);
    }
};

struct Repeat : Node {
    long times;
    Node *body;
    Repeat(long times, Node *body) : times(times), body(body) {}
    uint64_t run(Registers &registers) const override
    {
        uint64_t sum = 0;
        for (long i = 0; i < times; i++)
            sum += run_all(body, registers);
        return sum;
    }
};

static Node *load(uint64_t &seed)
{
    uint32_t choice = next_random(&seed);
    return new Load(choice % 16, choice / 16 % 1000);
}

static Node *statements(int nodes, int depth, uint64_t &seed)
{
    Node *first = nullptr, **link = &first;
    while (nodes > 0) {
        uint32_t choice = next_random(&seed);
        int inner = depth < 3 && choice % 4 == 0 ? (int)(2 + choice / 64 % (60 >> 2 * depth)) : 0;
        if (inner == 0) {
            *link = new Store(choice / 4 % 16, load(seed));
        } else if (choice / 4 % 2) {
            *link = new Repeat(2 + choice / 8 % 3, statements(inner, depth + 1, seed));
        } else {
            Node *condition = load(seed), *then = statements(inner / 2, depth + 1, seed);
            *link = new Branch(condition, then, statements(inner / 2, depth + 1, seed));
        }
        link = &(*link)->next;
        nodes -= 2 + inner;
    }
    return first;
}

int main(int argc, char **argv)
{
    uint64_t seed = 29;
    static const Node *program = statements(size_argument(argc, argv, 2200000), 0, seed);
    Registers registers{};
    for (int round = 0; round < 10; round++) {
        run_all(program, registers);
        printf("round %d: %" PRIu64 "\n", round, registers[round]);
    }
}
