// An address inside an ioctl's argument is found, also where /proc tells nothing of the pages.
// expect: compressed
#define FIELDS long list[10];
#include "case.h"
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>

static struct ifconf request;

static int list_interfaces(void)
{
    request = (struct ifconf){sizeof nodes[0]->list, {(char *)nodes[5000]->list}};
    return ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCGIFCONF, &request);
}

int main(void)
{
    build(NULL);
    pid_t child = fork();
    if (child == 0)
        _exit(prctl(PR_SET_DUMPABLE, 0) || geteuid() == 0 && setuid(65534) || list_interfaces());
    printf("%d\n", wait_for(child));
    printf("%d\n", list_interfaces());
    report("end");
}
