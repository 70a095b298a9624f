// mallinfo2 counts pooled objects, and malloc_trim gives back the memory of those that are free.
#define COUNT 400000
#define FIELDS long noise[6];
#include "case.h"
#include <malloc.h>

static long resident_mib(void)
{
    char text[128] = "";
    long pages;
    CHECK(read(open("/proc/self/statm", O_RDONLY), text, sizeof text - 1) > 0 && sscanf(text, "%*d %ld", &pages) == 1);
    return pages >> 8;
}

static void prepare(struct node *node, long i)
{
    for (int j = 0; j < 6; j++)
        node->noise[j] = (i + j) * 0x9e3779b97f4a7c15;
}

int main(void)
{
    long before = mallinfo2().uordblks, asked = COUNT * sizeof(struct node);
    build(prepare);
    long used = mallinfo2().uordblks - before, full = resident_mib();
    printf("in use: %d %d\n", used >= asked && used < asked * 5 / 4, mallinfo().uordblks == mallinfo2().uordblks);
    for (long i = 0; i < COUNT; i++)
        if (i % 10000)
            free(nodes[i]);
    struct mallinfo2 after = mallinfo2();
    printf("freed: %d %d\n", after.uordblks - before < 65536, after.fordblks > asked * 9 / 10);
    int trimmed = malloc_trim(0);
    printf("trimmed: %d %d\n", trimmed, full - resident_mib() > 15);
}
