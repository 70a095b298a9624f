// A daemon's start: every descriptor is closed, their numbers are reused, and the directory changes.
// expect: widened
#include "case.h"
#include <sys/stat.h>

int main(void)
{
    build(NULL);
    closefrom(3);
    for (int expected = 3; expected < 40; expected++)
        CHECK(open("scratch", O_RDWR | O_CREAT | O_APPEND, 0600) == expected);
    CHECK(chdir("/") == 0);
    nodes[5000]->value = 1L << 40;
    report("end");
    struct stat status;
    CHECK(fstat(3, &status) == 0 && status.st_size == 0);
    closefrom(0);
}
