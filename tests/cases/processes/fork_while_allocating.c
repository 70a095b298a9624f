// Each child allocates, widens and expands its copy of the pool; none of that shows in the parent.
// expect: compressed
#include "case.h"

static volatile int stop;

static void *churn(void *unused)
{
    while (!stop) {
        struct node *batch[64];
        for (int i = 0; i < 64; i++)
            batch[i] = new_node(i);
        for (int i = 0; i < 64; i++) {
            CHECK(batch[i]->value == i);
            free(batch[i]);
        }
    }
    return NULL;
}

int main(void)
{
    build(NULL);
    pthread_t first = start_thread(churn, 0), second = start_thread(churn, 0);
    for (int i = 0; i < 12; i++) {
        pid_t child = fork();
        if (child == 0) {
            nodes[COUNT - 1]->next = new_node(1L << 5 * i);
            if (i % 3 == 0)
                CHECK(write(1, &nodes[5065 + i]->value, 1) == 1);
            report("child");
            _exit(i);
        }
        CHECK(WEXITSTATUS(wait_for(child)) == i);
    }
    stop = 1;
    join_thread(first);
    join_thread(second);
    report("parent");
}
