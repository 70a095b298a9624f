//! Steps aside before the program restricts what its process may do.
#![allow(non_upper_case_globals, reason = "libc spells the calls so")]

use analysis::reason::Reason;
use libc::c_long;

use super::call::Call;
use crate::engine::memory::read_word;
use crate::engine::{self, Engine};
use crate::host::dispatch::PR_SET_SYSCALL_USER_DISPATCH;
use crate::os::sys;

/// Does what has to come before this system call, if it is one that restricts the process.
#[inline]
pub fn prepare(number: c_long, [first, second, third]: [u64; 3]) {
    use libc::*;
    // libseccomp finds out what the kernel supports by calls that can only fail.
    let step_aside: fn(&mut Engine) = match (number, first as u32) {
        (SYS_seccomp, SECCOMP_SET_MODE_STRICT) if second as u32 == 0 => Engine::seal,
        (SYS_seccomp, SECCOMP_SET_MODE_FILTER) if third != 0 => Engine::seal,
        (SYS_prctl, _) => match first as i32 {
            PR_SET_NO_NEW_PRIVS | PR_SET_SECCOMP | PR_SET_SYSCALL_USER_DISPATCH => Engine::seal,
            PR_SET_MDWE if second != 0 => |engine| engine.withdraw(Reason::Mdwe),
            _ => return,
        },
        _ => return,
    };
    if engine::is_open() {
        engine::locked(step_aside);
    }
}

pub fn restrict(call: &Call) -> Option<i64> {
    let [first, second, third, ..] = call.arguments;
    prepare(call.number, [first, second, third]);
    None
}

pub fn set_limit(call: &Call) -> Option<i64> {
    let (resource, new) = match call.arguments {
        [resource, new, ..] if call.number == libc::SYS_setrlimit => (resource, new),
        [0, resource, new, ..] => (resource, new),
        [process, resource, new, ..] if process == sys::process_id() => (resource, new),
        _ => return None,
    };
    let resource = resource as libc::__rlimit_resource_t;
    let is_memory = matches!(resource, libc::RLIMIT_AS | libc::RLIMIT_DATA);
    let soft = read_word(Some(new).filter(|&new| new != 0 && is_memory)?)?;
    engine::locked(|engine| engine.prepare_for_limit(resource, soft));
    None
}
