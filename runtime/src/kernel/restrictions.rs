//! Acts before the program restricts what its process may do, and steps aside if it has to.
#![allow(non_upper_case_globals, reason = "libc spells the calls so")]

use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use libc::c_long;

use super::call::Call;
use super::{arguments, filters};
use crate::engine::memory::read_word;
use crate::engine::{self, Engine};
use crate::host::dispatch::PR_SET_SYSCALL_USER_DISPATCH;
use crate::host::thread;
use crate::os::phase::WATCHING;
use crate::os::sys;

enum Restriction {
    /// With the address of its `struct sock_fprog`.
    Filter(u64),
    /// It changes nothing for the runtime, but an unprivileged program's filter can only come after it.
    NoNewPrivileges,
    /// Strict seccomp, or a dispatch of the program's own in place of the runtime's.
    OwnRules,
    NoNewCode,
}

impl Restriction {
    #[inline]
    fn of(number: c_long, [first, second, third]: [u64; 3]) -> Option<Self> {
        use libc::*;
        // libseccomp finds out what the kernel supports by calls that can only fail.
        let filter = (third != 0).then_some(Self::Filter(third));
        match (number, first as u32) {
            (SYS_seccomp, SECCOMP_SET_MODE_STRICT) if second as u32 == 0 => Some(Self::OwnRules),
            (SYS_seccomp, SECCOMP_SET_MODE_FILTER) => filter,
            (SYS_prctl, _) => match first as i32 {
                PR_SET_SECCOMP if second == u64::from(SECCOMP_MODE_FILTER) => filter,
                PR_SET_SECCOMP if second == u64::from(SECCOMP_MODE_STRICT) => Some(Self::OwnRules),
                PR_SET_SYSCALL_USER_DISPATCH => Some(Self::OwnRules),
                PR_SET_NO_NEW_PRIVS => Some(Self::NoNewPrivileges),
                PR_SET_MDWE if second != 0 => Some(Self::NoNewCode),
                _ => None,
            },
            _ => None,
        }
    }

    fn of_call(call: &Call) -> Option<Self> {
        let [first, second, third, ..] = call.arguments;
        Self::of(call.number, [first, second, third])
    }

    #[cold]
    fn prepare(self) {
        // Only a watched filter can be read safely, or seen at all if it does not go through libc.
        let watch_or_seal = |engine: &mut Engine| {
            let is_watching = engine.watch();
            if !is_watching {
                engine.seal();
            }
            is_watching
        };
        match self {
            _ if !engine::is_open() => {}
            Self::Filter(program) => {
                if engine::locked(watch_or_seal) {
                    filters::admit(program);
                }
            }
            // A child of `vfork` cannot start watching, and its parent is not restricted.
            Self::NoNewPrivileges if WATCHING.load(Relaxed) || thread::is_borrowed() => {}
            Self::NoNewPrivileges => _ = engine::locked(watch_or_seal),
            Self::OwnRules => engine::locked(Engine::seal),
            Self::NoNewCode => engine::locked(|engine| engine.withdraw(Reason::Mdwe)),
        }
    }
}

/// Does what has to come before this system call, if it is one that restricts the process.
#[inline]
pub fn prepare(number: c_long, arguments: [u64; 3]) {
    if let Some(restriction) = Restriction::of(number, arguments) {
        restriction.prepare();
    }
}

pub fn restrict(call: &Call) -> Option<i64> {
    Restriction::of_call(call)?.prepare();
    None
}

/// The kernel follows a filter's pointer to its rules.
pub fn rules(call: &Call) {
    if let Some(Restriction::Filter(program)) = Restriction::of_call(call)
        && let Some((_, rules)) = filters::rules_of(program)
    {
        arguments::hold_during(call, rules);
    }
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
