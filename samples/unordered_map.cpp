// Keeps statistics for SIZE events in a std::unordered_map, then queries it and walks it.
#include "sample.h"
#include <algorithm>
#include <unordered_map>

struct Statistics {
    long count = 0;
    long total = 0;
    long largest = 0;
};

int main(int argc, char **argv)
{
    int size = size_argument(argc, argv, 2600000);
    uint64_t users = 4 * uint64_t(size);
    std::unordered_map<long, Statistics> by_user;
    uint64_t seed = 11;
    for (int i = 0; i < size; i++) {
        Statistics &statistics = by_user[next_random(&seed) % users];
        long amount = next_random(&seed) % 10000;
        statistics.count++;
        statistics.total += amount;
        statistics.largest = std::max(statistics.largest, amount);
    }

    uint64_t total = 0, checksum = 0;
    for (int i = 0; i < size; i++) {
        auto found = by_user.find(next_random(&seed) % users);
        if (found != by_user.end())
            total += found->second.total;
    }
    for (const auto &[user, statistics] : by_user)
        checksum += user * statistics.count + statistics.largest;
    printf("%zu users, total %" PRIu64 ", checksum %" PRIu64 "\n", by_user.size(), total, checksum);
}
