// Looking at a call's arguments raises no SIGBUS where a mapping goes on past the end of its file.
#include "case.h"
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/uio.h>

int main(void)
{
    build(NULL);
    int file = memfd_create("short", 0);
    CHECK(file >= 0 && ftruncate(file, 4096) == 0);
    char *beyond = (char *)mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) + 4096;
    void **last = (void **)beyond - 1;
    last[0] = beyond;
    sigset_t all;
    CHECK(sigfillset(&all) == 0 && sigprocmask(SIG_BLOCK, &all, NULL) == 0);
    CHECK(ioctl(file, FIGETBSZ, last) == 0);
    CHECK(writev(1, (struct iovec *)beyond, 1) == -1 && errno == EFAULT);
    printf("%d\n", *(int *)last);
    report("end");
}
