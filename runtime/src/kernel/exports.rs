//! Functions of libc that matter even while no system call is watched.

use std::ffi::c_int;

use analysis::reason::Reason;

use crate::{startup, sys};

/// `_exit`, which runs no destructor.
pub extern "C" fn exit(status: c_int) -> ! {
    startup::finish();
    loop {
        sys::call_by_value(libc::SYS_exit_group, [status as u64]);
    }
}

/// An unprivileged program comes here before it can install a seccomp filter.
///
/// # Safety
/// As for libc's.
pub unsafe extern "C" fn prctl(
    option: c_int,
    second: u64,
    third: u64,
    fourth: u64,
    fifth: u64,
) -> c_int {
    if matches!(option, libc::PR_SET_NO_NEW_PRIVS | libc::PR_SET_SECCOMP) {
        super::calls::withdraw(Reason::Seccomp);
    }
    // SAFETY: the caller's. Going through libc has the call watched like any other.
    unsafe { libc::syscall(libc::SYS_prctl, option, second, third, fourth, fifth) as c_int }
}
