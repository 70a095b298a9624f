// The node is two pointers away from the system call's argument.
// expect: compressed
#include "case.h"
#include <sys/socket.h>

int main(void)
{
    build(NULL);
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends) == 0);
    struct iovec parts[] = {{&nodes[5042]->value, 8}, {&nodes[7077]->value, 8}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    CHECK(sendmsg(ends[0], &message, 0) == 16);
    long values[2];
    CHECK(recv(ends[1], values, 16, 0) == 16);
    printf("%ld %ld\n", values[0], values[1]);
    report("end");
}
