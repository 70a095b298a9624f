// `executes WAY PROGRAM ARGUMENT` becomes that program by one of the ways to exec. If it cannot, it
// prints the error and goes on to build a list. With fewer arguments it prints its signal state.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static char **words;

struct node {
    struct node *next;
    long value, unused[4];
};

static void build(void)
{
    struct node *head = NULL;
    for (int i = 0; i < 20000; i++) {
        struct node *node = calloc(1, sizeof *node);
        node->next = head, node->value = i, head = node;
    }
    long sum = 0;
    for (struct node *volatile node = head; node; node = node->next)
        sum += node->value;
    printf("%ld\n", sum);
    fflush(stdout);
}

static void *in_thread(void *unused)
{
    execv(words[0], words);
    return unused;
}

static void in_handler(int number)
{
    (void)number;
    execv(words[0], words);
}

// The largest environment that the kernel still takes, found by trying it in children.
static void with_full_environment(void)
{
    enum { ENTRIES = 64, MOST = 100000 };
    static char text[ENTRIES][MOST + 1], *entries[ENTRIES + 1];
    long fits = 0, too_much = (long)ENTRIES * MOST;
    for (;;) {
        long bytes = (fits + too_much) / 2, left = bytes;
        for (int i = 0; i < ENTRIES; i++, left -= MOST) {
            long length = left < 0 ? 0 : left < MOST ? left : MOST;
            entries[i] = memset(text[i], 'x', length);
            text[i][length] = 0;
        }
        if (bytes == fits) {
            execve(words[0], words, entries);
            return;
        }
        int status;
        if (!fork()) {
            close(1);
            execve(words[0], words, entries);
            _exit(99);
        }
        wait(&status);
        *(WEXITSTATUS(status) == 99 ? &too_much : &fits) = bytes;
    }
}

static int show_signals(void)
{
    sigset_t blocked;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    for (int number = 1; number < 32; number++) {
        struct sigaction action;
        sigaction(number, NULL, &action);
        printf("%d%d ", sigismember(&blocked, number), action.sa_handler == SIG_IGN);
    }
    return 0;
}

int main(int count, char **arguments)
{
    if (count != 4)
        return show_signals();
    words = arguments + 2;
    char *way = arguments[1], *path = words[0], *own[] = {"OWN=1", NULL};
    static char stack[1 << 16];
    pthread_t thread;
#define WAY(name) else if (!strcmp(way, name))
    if (0) {}
    WAY("execve") execve(path, words, own);
    WAY("execv") execv(path, words);
    WAY("execvp") execvp(path, words);
    WAY("execvpe") execvpe(path, words, own);
    WAY("execl") execl(path, path, words[1], NULL);
    WAY("execlp") execlp(path, path, words[1], NULL);
    WAY("execle") execle(path, path, words[1], NULL, own);
    // Some of these are on the stack.
    WAY("many") execle("/bin/sh", "sh", "-c", "exec \"$4\" \"$5\"", "0", "1", "2", "3", path, words[1], NULL, own);
    WAY("fexecve") fexecve(open(path, O_RDONLY | O_CLOEXEC), words, own);
    WAY("execveat") execveat(open("/", O_PATH | O_CLOEXEC), path + 1, words, own, 0);
    WAY("syscall") syscall(SYS_execve, path, words, NULL);
    WAY("bad-address") syscall(SYS_execve, path, words, 8);
    WAY("compressed") build(), execv(path, words);
    WAY("thread") pthread_create(&thread, NULL, in_thread, NULL), pthread_join(thread, NULL);
    WAY("handler") {
        sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
        struct sigaction action = {.sa_handler = in_handler, .sa_flags = SA_ONSTACK};
        sigfillset(&action.sa_mask);
        sigaction(SIGHUP, &action, NULL);
        raise(SIGHUP);
    }
    WAY("itself") build(), execl("/proc/self/exe", "again", "execv", path, words[1], NULL);
    WAY("full") with_full_environment();
    WAY("vfork") {
        if (!vfork())
            execv(path, words), _exit(127);
        return wait(NULL) < 0;
    }
    printf("%s\n", strerror(errno));
    build();
}
