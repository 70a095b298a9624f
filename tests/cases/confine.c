/* confine WAY... -- COMMAND...: starts a command as a service manager or a container would. */
#include "filter.h"
#include <sched.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/wait.h>

enum { SET_DISPATCH = 59, SET_MDWE = 65 };

static void no_new_privileges(void)
{
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
}

/* Answers one option of prctl as a kernel that lacks it does. */
static void refuse_option(int option)
{
    struct sock_filter rules[] = {
        LOAD(nr), IF_EQUAL(SYS_prctl, 3), LOAD(args), IF_EQUAL(option, 1),
        RETURN(SECCOMP_RET_ERRNO | EINVAL), RETURN(SECCOMP_RET_ALLOW),
    };
    no_new_privileges();
    install_filter(rules, sizeof rules / sizeof *rules, 0);
}

static void refuse_call(int number)
{
    struct sock_filter rules[] = {LOAD(nr), IF_EQUAL(number, 1), RETURN(SECCOMP_RET_ERRNO | EPERM), RETURN(SECCOMP_RET_ALLOW)};
    no_new_privileges();
    install_filter(rules, sizeof rules / sizeof *rules, 0);
}

static void allow_listed(char *list)
{
    int calls[512], count = 0;
    for (char *number = strtok(list, ","); number; number = strtok(NULL, ","))
        calls[count++] = atoi(number);
    no_new_privileges();
    allow_only(calls, count);
}

/* The parent stays outside, and ends as the first process does. */
static void become_first_process(void)
{
    REQUIRE(unshare(CLONE_NEWPID | CLONE_NEWNS) == 0);
    int status;
    pid_t child = fork();
    if (child == 0) {
        CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
        CHECK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
        REQUIRE(mount("proc", "/proc", "proc", 0, NULL) == 0);
        return;
    }
    CHECK(waitpid(child, &status, 0) == child);
    if (WIFSIGNALED(status))
        raise(WTERMSIG(status));
    exit(WEXITSTATUS(status));
}

int main(int count, char **words)
{
    for (words++; strcmp(*words, "--"); words++) {
        if (!strcmp(*words, "no-dispatch"))
            refuse_option(SET_DISPATCH);
        else if (!strcmp(*words, "no-set-mm"))
            refuse_option(PR_SET_MM);
        else if (!strcmp(*words, "no-mremap"))
            refuse_call(SYS_mremap);
        else if (!strcmp(*words, "no-new-privs"))
            no_new_privileges();
        else if (!strcmp(*words, "mdwe"))
            REQUIRE(prctl(SET_MDWE, 1, 0, 0, 0) == 0);
        else if (!strcmp(*words, "no-aslr"))
            REQUIRE(syscall(SYS_personality, 0x0040000) >= 0);
        else if (!strcmp(*words, "pid-1"))
            become_first_process();
        else
            CHECK(!strncmp(*words, "allow=", 6)), allow_listed(*words + 6);
    }
    CHECK(execvp(words[1], words + 1) == 0);
}
