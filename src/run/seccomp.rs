//! A filter need allow only the calls that the manual lists, so under one a launch leaves out all that only saves time.

use nix::libc;

pub fn is_filtered() -> bool {
    // SAFETY: it takes no more arguments.
    unsafe { libc::prctl(libc::PR_GET_SECCOMP) > 0 }
}
