// A thread keeps what it frees in several places. A second free is noticed wherever the object is by then.
// expect: compressed
#include "case.h"
#include <sys/resource.h>

static void *nothing(void *argument)
{
    return argument;
}

int main(void)
{
    build(NULL);
    join_thread(start_thread(nothing, 0));
    CHECK(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}) == 0);
    const int counts[] = {1, 2, 3, 7, 300};
    for (int i = 0; i < 10; i++) {
        fflush(stdout);
        pid_t child = fork();
        if (child == 0) {
            /* The message is not glibc's. */
            close(2);
            /* Uses up the thread's free objects, for every other case. */
            for (int k = 0; i % 2 && k < 63 - COUNT % 64; k++)
                new_node(k);
            for (int k = 0; k < counts[i / 2]; k++)
                free(nodes[100 + 65 * k]);
            free(OPAQUE(nodes[100]));
            _exit(0);
        }
        int status = wait_for(child);
        printf("after %d: %d\n", counts[i / 2], WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
    }
    report("end");
}
