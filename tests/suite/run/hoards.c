// Keeps 48 MiB in the place that its argument names.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BYTES = 48 << 20, BLOCK = 1 << 16, SMALL = 32 };

static void *volatile kept;

static void fill(void *block, size_t size)
{
    kept = block;
    memset(kept, 1, size);
}

int main(int count, char **words)
{
    const char *place = count > 1 ? words[1] : "";
    if (!strcmp(place, "blocks"))
        for (int i = 0; i < BYTES / BLOCK; i++)
            fill(malloc(BLOCK), BLOCK);
    if (!strcmp(place, "shrunk"))
        for (int i = 0; i < 10000; i++) {
            fill(malloc(800), SMALL);
            kept = realloc(kept, SMALL);
        }
    if (!strcmp(place, "freed")) {
        fill(malloc(BYTES), BYTES);
        free(kept);
        _exit(0);
    }
    if (!strcmp(place, "objects"))
        for (int i = 0; i < BYTES / SMALL; i++)
            fill(malloc(SMALL), SMALL);
    if (!strcmp(place, "mapping")) {
        fill(mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), BYTES);
        munmap(kept, BYTES);
    }
    if (!strcmp(place, "child") && !fork())
        execl(words[0], words[0], "objects", NULL);
    // An idle child has its parent's pages, which is no reason to follow it.
    if (!strcmp(place, "blocks") && !fork())
        _exit(0);
    wait(NULL);
    puts(place);
}
