// `new` throws at the limit, also from a site that allocates in line, and works again afterwards.
// expect: wide
// reason: out-of-space
#include "limit.h"
#include <list>

int main()
{
    set_limit(RLIMIT_AS, 96 * MIB);
    for (int round = 0; round < 2; round++) {
        std::list<long> list;
        try {
            for (;;)
                list.push_back(list.size() % 100);
        } catch (const std::bad_alloc &) {
            list.front() = 1L << 60;
        }
        bool is_near = list.size() * 32 > 64 * MIB;
        list.clear();
        printf("%d\n", is_near);
    }
}
