/* A server that takes commands from a FIFO, a letter each, and answers each with a line in a file.
 * usage: server FIFO ANSWERS [daemon] */
#include "../../cases/witness.h"
#include <sys/syscall.h>

struct node {
    struct node *next;
    long value, unused[4];
};

int main(int count, char **arguments)
{
    struct node *head = NULL;
    if (count > 3)
        CHECK(daemon(1, 1) == 0);
    int commands = open(arguments[1], O_RDWR), answers = open(arguments[2], O_RDWR | O_CREAT | O_APPEND, 0600);
    CHECK(commands >= 0 && answers >= 0);
    for (char command; read(commands, &command, 1) == 1 && command != 'q';) {
        long total = 0;
        for (long i = 0; command == 'g' && i < 1000000; i++) {
            struct node *node = calloc(1, sizeof *node);
            node->next = head, node->value = i % 100, head = node;
        }
        if (command == 'r')
            syscall(SYS_io_setup, 0, NULL);
        for (struct node *node = head; node; node = node->next)
            total += node->value;
        dprintf(answers, "%d %ld\n", getpid(), total);
    }
}
