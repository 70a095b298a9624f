//! What may forbid a launch more than it needs. It then leaves out what only saves time.

use std::fs::File;
use std::io::Read;

use nix::libc;

/// A seccomp filter need allow only the calls that the manual lists.
pub fn is_filtered() -> bool {
    // SAFETY: it takes no more arguments.
    unsafe { libc::prctl(libc::PR_GET_SECCOMP) > 0 }
}

/// Under AppArmor or SELinux, the program may have rules of its own from its `exec` on.
pub fn is_labelled() -> bool {
    let label = File::open("/proc/self/attr/current").and_then(|mut it| it.read(&mut [0]));
    label.is_ok()
}
