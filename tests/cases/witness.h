/* Lets a program show that a pool is compressed at this very moment, which the stats cannot: they are
 * written at exit, and not at all after a crash or an exec. A compressed chunk's wide view is not mapped. */
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (printf("line %d: failed: %s (errno %d)\n", __LINE__, #condition, errno), exit(1)))

/* Keeps the compiler from knowing a value, or from moving memory accesses past this point. */
#define OPAQUE(value) ({ __typeof__((value) + 0) opaque = (value); __asm__ volatile("" : "+r"(opaque) : : "memory"); opaque; })
#define BARRIER() __asm__ volatile("" : : : "memory")
#define NOINLINE __attribute__((noinline))

/* A native run that ends this way lacks a feature of the CPU or the kernel, and the case is skipped. */
#define REQUIRE(condition) ((condition) ? (void)0 : (printf("needs %s\n", #condition), exit(77)))

static inline int is_hidden(uintptr_t address)
{
    FILE *maps = fopen("/proc/thread-self/maps", "r");
    CHECK(maps);
    unsigned long start, end;
    char readable;
    int hidden = 1;
    while (fscanf(maps, "%lx-%lx %c%*[^\n]", &start, &end, &readable) == 3)
        if (start <= address && address < end)
            hidden = readable == '-';
    fclose(maps);
    return hidden;
}

/* The harness requires every line of the file `witness` to say "compressed". This is for what holds only
 * under ptrpress, and so cannot be printed. */
static inline void witness_that(int holds, const char *moment)
{
    FILE *file = fopen("witness", "a");
    CHECK(file);
    fprintf(file, "%s %s\n", holds ? "compressed" : "wide", moment);
    fclose(file);
}

static inline void witness(const void *object, const char *moment)
{
    witness_that(is_hidden((uintptr_t)object), moment);
}

/* The number after `name` in one of the kernel's files. */
static inline long figure(const char *path, const char *name)
{
    FILE *file = fopen(path, "r");
    CHECK(file);
    char line[256];
    long value = -1;
    while (fgets(line, sizeof line, file))
        if (strncmp(line, name, strlen(name)) == 0)
            value = atol(line + strlen(name));
    fclose(file);
    return value;
}

static inline long anonymous_kib(void)
{
    return figure("/proc/self/smaps_rollup", "Anonymous:");
}
