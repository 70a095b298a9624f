// A datagram that meets EFAULT is gone. The node is in the second message of the vector.
// expect: compressed
#define FIELDS char text[16];
#include "case.h"
#include <sys/socket.h>

int main(void)
{
    build(NULL);
    int ends[2];
    char first[16];
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends) == 0);
    CHECK(send(ends[0], "one", 4, 0) == 4 && send(ends[0], "two", 4, 0) == 4);
    struct iovec parts[] = {{first, 16}, {nodes[5000]->text, 16}};
    struct mmsghdr messages[] = {{.msg_hdr = {.msg_iov = parts, .msg_iovlen = 1}},
                                 {.msg_hdr = {.msg_iov = parts + 1, .msg_iovlen = 1}}};
    CHECK(recvmmsg(ends[1], messages, 2, MSG_DONTWAIT, NULL) == 2);
    printf("%s %s\n", first, nodes[5000]->text);
    report("end");
}
