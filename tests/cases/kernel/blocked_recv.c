// A thread is blocked in recv on a mailbox from before the first compression until after the
// mailboxes' pool has passed the threshold.
// expect: compressed
#include "case.h"
#include <sys/socket.h>

struct mailbox {
    struct mailbox *next;
    char text[56];
};

static struct mailbox *mailboxes;
static int ends[2];

static NOINLINE void add_mailboxes(int count)
{
    while (count--) {
        struct mailbox *mailbox = calloc(1, sizeof *mailbox);
        mailbox->next = mailboxes;
        mailboxes = mailbox;
    }
}

static void *receive(void *mailbox)
{
    return (void *)recv(ends[1], ((struct mailbox *)mailbox)->text, 56, 0);
}

int main(void)
{
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends) == 0);
    add_mailboxes(OPAQUE(700));
    struct mailbox *mailbox = mailboxes;
    pthread_t thread = start_thread(receive, (long)mailbox);
    usleep(50000);
    build(NULL);
    add_mailboxes(OPAQUE(10000));
    CHECK(send(ends[0], "the only datagram", 18, 0) == 18);
    CHECK(join_thread(thread) == 18);
    puts(mailbox->text);
    report("end");
}
