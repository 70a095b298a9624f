/* Does one of the things that cost a compressed program time or memory, and prints a checksum.
 * Its peak RSS goes to stderr: what `wait4` tells would include the process that has started it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NOINLINE __attribute__((noinline))

struct node {
    struct node *next;
    long values[24];
};

static NOINLINE struct node *build(long count)
{
    struct node *head = NULL;
    for (long i = 0; i < count; i++) {
        struct node *node = calloc(1, sizeof *node);
        node->next = head;
        node->values[0] = i % 100;
        head = node;
    }
    return head;
}

static unsigned long walk(const struct node *head, int rounds)
{
    unsigned long sum = 0;
    for (int round = 0; round < rounds; round++)
        for (const volatile struct node *node = head; node; node = node->next)
            sum = sum * 3 + node->values[0];
    return sum;
}

/* No tier has code in line for `lods`. */
static unsigned long slowly(const struct node *head)
{
    unsigned long sum = 0;
    for (int round = 0; round < 300; round++)
        for (const struct node *node = head; node; node = node->next) {
            const long *from = node->values;
            long value;
            __asm__ volatile("lodsq" : "=a"(value), "+S"(from) : : "memory");
            sum += value;
        }
    return sum;
}

/* Every other element of each node's array is a constant of its own. */
static unsigned long arrays(void)
{
    struct node *head = NULL;
    unsigned long sum = 0;
    for (long i = 0; i < 100000; i++) {
        struct node *node = malloc(sizeof *node);
        node->next = head;
        head = node;
        for (volatile int k = 0; k < 24; k++)
            node->values[k] = k % 2 ? i : k;
    }
    for (; head; head = head->next)
        for (volatile int k = 0; k < 24; k++)
            sum += head->values[k];
    return sum;
}

/* One list goes through the pools of 16 sizes. */
static unsigned long classes(void)
{
    struct node *head = NULL;
    for (long i = 0; i < 640000; i++) {
        struct node *node = calloc(1, sizeof *node + 16 * (i * 7 % 16));
        node->next = head;
        node->values[0] = i % 100;
        head = node;
    }
    return walk(head, 4);
}

#define TIMES_4(F, N) F(N##0) F(N##1) F(N##2) F(N##3)
#define TIMES_16(F, N) TIMES_4(F, N##0) TIMES_4(F, N##1) TIMES_4(F, N##2) TIMES_4(F, N##3)
#define TIMES_64(F, N) TIMES_16(F, N##0) TIMES_16(F, N##1) TIMES_16(F, N##2) TIMES_16(F, N##3)
#define TIMES_256(F, N) TIMES_64(F, N##0) TIMES_64(F, N##1) TIMES_64(F, N##2) TIMES_64(F, N##3)
#define TIMES_2048(F) TIMES_256(F, 1) TIMES_256(F, 2) TIMES_256(F, 3) TIMES_256(F, 4) \
    TIMES_256(F, 5) TIMES_256(F, 6) TIMES_256(F, 7) TIMES_256(F, 8)
#define DEFINE(N) static long read_##N(const struct node *node) { return node->values[0] ^ N; }
#define NAME(N) read_##N,
TIMES_2048(DEFINE)
static long (*const volatile readers[])(const struct node *) = {TIMES_2048(NAME)};

/* Calls 2048 functions once, and then the last 256 of them often. */
static unsigned long functions(const struct node *head)
{
    unsigned long sum = 0;
    for (long i = 0; head; head = head->next, i++)
        sum += readers[i < 2048 ? i : 2047 - i % 256](head);
    return sum;
}

int main(int count, char **arguments)
{
    const char *what = count > 1 ? arguments[1] : "";
    unsigned long sum = 0;
    if (!strcmp(what, "list"))
        sum = walk(build(400000), 1);
    else if (!strcmp(what, "slowly"))
        sum = slowly(build(30000));
    else if (!strcmp(what, "arrays"))
        sum = arrays();
    else if (!strcmp(what, "classes"))
        sum = classes();
    else if (!strcmp(what, "functions"))
        sum = functions(build(200000));
    printf("%lx\n", sum);

    char line[256];
    for (FILE *status = fopen("/proc/self/status", "r"); fgets(line, sizeof line, status);)
        if (!strncmp(line, "VmHWM:", 6))
            fprintf(stderr, "%ld\n", 1024 * atol(line + 6));
}
