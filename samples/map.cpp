// Counts SIZE keys in a std::map, then searches it, walks it and erases a part.
#include "sample.h"
#include <map>

int main(int argc, char **argv)
{
    int size = size_argument(argc, argv, 2300000);
    std::map<int, long> counts;
    uint64_t seed = 9;
    // Keys come in bursts from one range at a time.
    for (int i = 0, range = 0; i < size; i++) {
        if (i % 64 == 0)
            range = next_random(&seed) >> 4;
        counts[range + next_random(&seed) % 4096] += i % 100;
    }

    uint64_t checksum = 0;
    for (int i = 0; i < size / 8; i++) {
        auto found = counts.lower_bound(next_random(&seed) >> 4);
        if (found != counts.end())
            checksum += found->second;
    }
    for (auto entry = counts.begin(); entry != counts.end();) {
        checksum = checksum * 31 + entry->first;
        entry = entry->second < 10 ? counts.erase(entry) : std::next(entry);
    }
    printf("%zu keys left, checksum %" PRIu64 "\n", counts.size(), checksum);
}
