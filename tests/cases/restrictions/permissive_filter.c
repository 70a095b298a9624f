// Neither `no_new_privs` nor a filter that allows the runtime's calls ends compression.
// expect: widened
#include "case.h"
#include "filter.h"

int main(void)
{
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    build(NULL);
    struct sock_filter rules[] = {LOAD(nr),
                                  IF_EQUAL(SYS_socket, 1), RETURN(SECCOMP_RET_ERRNO | EPERM),
                                  IF_EQUAL(SYS_ptrace, 1), RETURN(SECCOMP_RET_KILL_PROCESS),
                                  RETURN(SECCOMP_RET_ALLOW)};
    install_filter(rules, 6, 0);
    CHECK(syscall(SYS_socket, 1, 1, 0) == -1 && errno == EPERM);
    OPAQUE(nodes[5000])->value = 1L << 20;
    for (int i = 0; i < COUNT; i++)
        new_node(i);
    witness(nodes[5000], "under the filter");
    report("end");
}
