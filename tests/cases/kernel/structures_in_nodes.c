// Calls fill and read structures inside nodes, with values that widen fields, and leave the rest as it was.
// expect: widened
#include "witness.h"
#include <poll.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <signal.h>
#define FIELDS struct stat status; struct pollfd polled; struct epoll_event event; socklen_t len; int option; \
    struct sockaddr name; struct timespec time; sigset_t mask; int ends[2]; char letter;
#include "case.h"

int main(void)
{
    build(NULL);
    struct node *node = nodes[5000], *other = nodes[9000];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, node->ends) == 0);
    CHECK(stat("/dev/null", &node->status) == 0 && S_ISCHR(node->status.st_mode));
    node->len = sizeof node->name;
    CHECK(getsockname(node->ends[0], &node->name, &node->len) == 0 && node->name.sa_family == AF_UNIX);
    other->len = sizeof other->option;
    CHECK(getsockopt(node->ends[0], SOL_SOCKET, SO_TYPE, &other->option, &other->len) == 0);
    printf("%u %d\n", node->len, other->option);

    static struct iovec letters[1024];
    for (int i = 0; i < 1024; i++)
        nodes[19 * i]->letter = 'a' + i % 26, letters[i] = (struct iovec){&nodes[19 * i]->letter, 1};
    CHECK(writev(node->ends[1], letters, 1024) == 1024);
    int polls = epoll_create1(0);
    node->event = (struct epoll_event){EPOLLIN, {.ptr = node}};
    CHECK(epoll_ctl(polls, EPOLL_CTL_ADD, node->ends[0], &node->event) == 0);
    CHECK(epoll_pwait(polls, &other->event, 1, -1, &node->mask) == 1 && other->event.data.ptr == node);
    node->polled = (struct pollfd){node->ends[0], POLLIN};
    CHECK(poll(&node->polled, 1, -1) == 1 && node->polled.revents == POLLIN);
    node->time.tv_nsec = 1000;
    CHECK(pselect(0, NULL, NULL, NULL, &node->time, &node->mask) == 0);
    sigaddset(&node->mask, SIGUSR1);
    CHECK(sigprocmask(SIG_BLOCK, &node->mask, NULL) == 0 && sigprocmask(SIG_BLOCK, NULL, &other->mask) == 0);
    for (int i = 0; i < 1024; i++)
        letters[i].iov_base = &nodes[19 * i + 1]->letter;
    CHECK(readv(node->ends[0], letters, 1024) == 1024);
    printf("%d %c%c\n", sigismember(&other->mask, SIGUSR1), nodes[20]->letter, nodes[19 * 1023 + 1]->letter);
    CHECK(writev(1, (struct iovec *)8, 1) == -1 && errno == EFAULT);
    witness(node, "after the calls");
    report("end");
}
