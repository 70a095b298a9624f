/* The list that a case compresses before it meets its hazard. Define FIELDS to add fields to its nodes. */
#pragma once
#include "witness.h"
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#ifndef FIELDS
#define FIELDS
#endif
#ifndef COUNT
#define COUNT 20000
#endif

struct node {
    struct node *next;
    long value;
    FIELDS
    /* Keeps compression worthwhile whatever the case does to the other fields. */
    long unused[8];
};

static struct node *nodes[COUNT];

#define EACH(node_) for (struct node *node_ = OPAQUE(nodes[0]); node_; node_ = node_->next)

/* The one site of the list's pool. */
static NOINLINE struct node *new_node(long value)
{
    struct node *node = (struct node *)calloc(1, sizeof *node);
    CHECK(node);
    node->value = value;
    return OPAQUE(node);
}

/* Links COUNT nodes, each passed to `prepare` if there is one, and witnesses that they are compressed. */
static inline void build(void (*prepare)(struct node *, long))
{
    for (long i = 0; i < COUNT; i++) {
        nodes[i] = new_node(i % 100);
        if (i)
            nodes[i - 1]->next = nodes[i];
        if (prepare)
            prepare(nodes[i], i);
    }
    witness(nodes[COUNT / 2], "after build");
}

static inline unsigned long mix(unsigned long hash, unsigned long value)
{
    return (hash ^ hash >> 29) * 0x9e3779b97f4a7c15 + value;
}

static NOINLINE __attribute__((unused)) unsigned long checksum(void)
{
    unsigned long hash = 0;
    EACH(node)
        hash = mix(mix(hash, node->value), node->unused[0] | node->unused[7]);
    return hash;
}

static inline void report(const char *moment)
{
    printf("%s: %lx\n", moment, checksum());
    fflush(stdout);
}

/* Copies a byte at a time, so that a case can fill or print a field with no help from libc or the kernel. */
static inline void copy_bytes(void *to, const void *from, size_t size)
{
    for (size_t i = 0; i < size; i++)
        ((volatile char *)to)[i] = ((const volatile char *)from)[i];
}

static inline unsigned long mix_bytes(unsigned long hash, const void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        hash = mix(hash, ((const volatile unsigned char *)bytes)[i]);
    return hash;
}

static inline pthread_t start_thread(void *(*function)(void *), long argument)
{
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, function, (void *)argument) == 0);
    return thread;
}

static inline long join_thread(pthread_t thread)
{
    void *result;
    CHECK(pthread_join(thread, &result) == 0);
    return (long)result;
}

static inline int wait_for(pid_t child)
{
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child);
    return status;
}
