// Fills a std::list with SIZE numbers, then filters, splices, reverses and sums it.
#include "sample.h"
#include <list>
#include <numeric>

int main(int argc, char **argv)
{
    int size = size_argument(argc, argv, 4000000);
    std::list<int> numbers;
    uint64_t seed = 10;
    for (int i = 0; i < size; i++)
        numbers.push_back(next_random(&seed) % 1000000);

    for (int round = 0; round < 6; round++) {
        numbers.remove_if([round](int number) { return number % 101 == round; });
        std::list<int> small;
        for (auto number = numbers.begin(); number != numbers.end();) {
            auto current = number++;
            if (*current < 20000 * round)
                small.splice(small.end(), numbers, current);
        }
        numbers.splice(numbers.begin(), small);
        numbers.reverse();
        uint64_t checksum = std::accumulate(numbers.begin(), numbers.end(), uint64_t{0},
                                            [](uint64_t sum, int number) { return sum * 31 + number; });
        printf("%zu numbers, checksum %" PRIu64 "\n", numbers.size(), checksum);
    }
}
