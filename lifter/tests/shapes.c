/* Control flow that a lifter has to see through. */
#include <stdio.h>
#include <stdlib.h>

#define KEEP __attribute__((noinline))

KEEP void die(const char *why) {
    fputs(why, stderr);
    exit(2);
}

KEEP int dispatch(int kind, int x) {
    switch (kind) {
    case 0: return puts("zero") + x;
    case 1: return putchar(x) * 3;
    case 2: return x * x + getchar();
    case 3: return rand() - x;
    case 4: return printf("%d", x) ^ 5;
    case 5: return fflush(stdout) / x;
    default: return -1;
    }
}

KEEP int checked(int x) {
    if (__builtin_expect(x == 7, 0))
        abort();
    if (x < 0)
        die("negative");
    return dispatch(x, x + 1);
}

KEEP long sum(const long *numbers, int count) {
    long total = 0;
    for (int i = 0; i < count; i++)
        total += numbers[i];
    return total;
}

int main(int argc, char **argv) {
    return checked(argc) + dispatch(argc, 2) + (int)sum((const long *)argv, argc);
}
