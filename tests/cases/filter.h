/* Seccomp filters that list system calls. */
#pragma once
#include "witness.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define LOAD(field) ((struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field)))
#define IF_EQUAL(value, skip) ((struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, value, 0, skip))
#define RETURN(verdict) ((struct sock_filter)BPF_STMT(BPF_RET, verdict))

/* As libseccomp does it. The caller is root, or has given up new privileges. */
static inline void install_filter(struct sock_filter *rules, size_t count, unsigned flags)
{
    struct sock_fprog filter = {count, rules};
    CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &filter) == 0);
}

/* Any other call, from any thread, kills the process. */
static inline void allow_only(const int *calls, size_t count)
{
    struct sock_filter rules[2 * count + 2];
    rules[0] = LOAD(nr);
    for (size_t i = 0; i < count; i++)
        rules[2 * i + 1] = IF_EQUAL(calls[i], 1), rules[2 * i + 2] = RETURN(SECCOMP_RET_ALLOW);
    rules[2 * count + 1] = RETURN(SECCOMP_RET_KILL_PROCESS);
    install_filter(rules, 2 * count + 2, SECCOMP_FILTER_FLAG_TSYNC);
}

#define ALLOW_ONLY(...) allow_only((int[]){__VA_ARGS__}, sizeof((int[]){__VA_ARGS__}) / sizeof(int))
