// Several types are thrown from a hot loop, past destructors that use nodes held in registers.
// expect: compressed
#include "case.h"
#include <stdexcept>

struct Found {
    node *where;
};

struct Guard {
    node *held;
    ~Guard() { held->value += 2; }
};

static NOINLINE void search(node *from, int depth, int kind)
{
    Guard guard{from->next};
    if (depth)
        search(from->next, depth - 1, kind);
    for (node *at = from; at; at = at->next)
        if (at->value % 16 == 15) {
            if (kind == 0)
                throw Found{at};
            if (kind == 1)
                throw at->value;
            if (kind == 2)
                throw std::out_of_range(std::to_string(at->next->value));
            throw at;
        }
}

int main()
{
    build(nullptr);
    unsigned long hash = 0;
    for (int i = 0; i < COUNT - 1000; i += 23) {
        node *start = nodes[i];
        try {
            try {
                search(start, i % 5, i % 4);
            } catch (long value) {
                hash = mix(hash, value + start->value);
                throw;
            }
        } catch (const Found &found) {
            hash = mix(hash, found.where->value + start->next->value);
        } catch (const std::logic_error &error) {
            hash = mix_bytes(hash, error.what(), strlen(error.what()));
        } catch (node *where) {
            hash = mix(hash, where->next->value);
        } catch (...) {
            start->value++;
        }
    }
    printf("%lx\n", hash);
    report("end");
}
