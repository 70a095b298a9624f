//! Steps aside before the program restricts what its process may do.
#![allow(non_upper_case_globals, reason = "libc spells the calls so")]

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use analysis::reason::Reason;
use libc::c_long;

use super::dispatch::PR_SET_SYSCALL_USER_DISPATCH;
use crate::engine::{self, Engine, SEALED};

/// Does what has to come before this system call, if it is one that restricts the process.
#[inline]
pub fn prepare(number: c_long, [first, second, third]: [u64; 3]) {
    use libc::*;
    // libseccomp finds out what the kernel supports by calls that can only fail.
    let reason = match (number, first as i32) {
        (SYS_seccomp, _) if first as u32 == SECCOMP_SET_MODE_STRICT && second as u32 == 0 => {
            Reason::Seccomp
        }
        (SYS_seccomp, _) if first as u32 == SECCOMP_SET_MODE_FILTER && third != 0 => {
            Reason::Seccomp
        }
        (SYS_prctl, PR_SET_NO_NEW_PRIVS | PR_SET_SECCOMP | PR_SET_SYSCALL_USER_DISPATCH) => {
            Reason::Seccomp
        }
        (SYS_prctl, PR_SET_MDWE) if second != 0 => Reason::Mdwe,
        _ => return,
    };
    if engine::exists() && !SEALED.load(Relaxed) {
        engine::locked(|engine| engine.step_aside(reason));
    }
}

impl Engine {
    fn step_aside(&mut self, reason: Reason) {
        self.withdraw(reason);
        // A child of `vfork` restricts only itself, and its parent still has a report to write.
        if reason == Reason::Seccomp && !super::is_borrowed_thread() {
            // Nothing that the report tells will change any more, and the filter may forbid writing it.
            self.report();
            SEALED.store(true, SeqCst);
        }
    }
}
