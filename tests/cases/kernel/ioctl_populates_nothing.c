// Searching an ioctl's argument for addresses touches no page that the program has not.
#include "case.h"
#include <linux/fs.h>
#include <sys/ioctl.h>

int main(void)
{
    build(NULL);
    int file = memfd_create("empty", 0);
    unsigned char resident[4];
    char *pages = mmap(NULL, sizeof resident * 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    void **words = (void **)(pages + 4096) - 2;
    words[1] = pages + 2 * 4096;
    CHECK(ioctl(file, FIGETBSZ, words) == 0);
    CHECK(ioctl(file, _IOWR('z', 1, char[16]), words) == -1);
    CHECK(ioctl(file, _IOWR('z', 1, char[16]), pages + 3 * 4096) == -1);
    CHECK(mincore(pages, sizeof resident * 4096, resident) == 0);
    printf("%d %d %d %d\n", resident[0], resident[1], resident[2], resident[3]);
    report("end");
}
