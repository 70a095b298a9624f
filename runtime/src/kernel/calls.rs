//! Looks at each system call before it is made, and makes those that need more than a look.
#![allow(non_upper_case_globals, reason = "libc spells the calls so")]

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use libc::c_long;

use super::helper::Caller;
use super::{arguments, delivery, exec, signals};
use crate::engine::{self, Engine, POOLING, WATCHING};
use crate::pool::{self, access::read_word};
use crate::thread::{self, Thread};
use crate::{startup, stress, sys};

const ARCH_SET_FS: u64 = 0x1002;
const PR_SET_SYSCALL_USER_DISPATCH: i32 = 59;
/// In `clone3`'s flags.
const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;

/// The loader has mapped code, and will close its file once the rest is mapped too.
static LOADING: AtomicBool = AtomicBool::new(false);

pub fn serve(caller: &mut Caller) {
    let result = if WATCHING.load(Relaxed) {
        intercept(caller)
    } else {
        None
    };
    caller.rcx = result.is_some().into();
    caller.rax = result.map_or(caller.rax, |result| result as u64);
}

pub fn withdraw(reason: Reason) {
    if POOLING.load(Relaxed) || WATCHING.load(Relaxed) {
        engine::locked(|engine| engine.withdraw(reason));
    }
}

/// The call's result, or `None` if it is still to be made.
fn intercept(caller: &Caller) -> Option<i64> {
    use libc::*;
    let number = c_long::from(caller.rax as i32);
    let arguments @ [first, second, third, fourth, fifth, sixth] = [
        caller.rdi, caller.rsi, caller.rdx, caller.r10, caller.r8, caller.r9,
    ];
    let thread = thread::current();
    thread.use_our_stack();
    stress::moment(None);
    if number != SYS_mmap {
        arguments::pin_all(number, arguments);
    }
    let waiting_mask = match number {
        SYS_rt_sigsuspend => Some(first),
        SYS_ppoll => Some(fourth),
        SYS_epoll_pwait | SYS_epoll_pwait2 => Some(fifth),
        SYS_pselect6 if sixth != 0 => read_word(sixth),
        _ => None,
    };
    let waiting_mask = waiting_mask
        .filter(|&address| address != 0)
        .and_then(read_word);
    thread.signals.waiting_mask.set(waiting_mask);
    let range = first..first.saturating_add(second);
    let emulated = |result: Result<(), i32>| result.map_or_else(|error| -i64::from(error), |()| 0);
    match number {
        SYS_rt_sigaction => return signals::sigaction(thread, arguments).map(emulated),
        SYS_rt_sigprocmask => return signals::sigprocmask(thread, arguments).map(emulated),
        SYS_rt_sigpending => return signals::sigpending(thread, arguments).map(emulated),
        // From a handler that was running when watching began: later ones return through ours.
        // SAFETY: the kernel is about to take its frame from there.
        SYS_rt_sigreturn => delivery::adopt(unsafe { &mut *(caller.stack_pointer() as *mut _) }),
        SYS_sigaltstack => {
            return Some(emulated(signals::sigaltstack(
                thread,
                arguments,
                caller.stack_pointer(),
            )));
        }
        SYS_fork => return start_task(thread, number, arguments, 0, 0),
        SYS_vfork => {
            return start_task(
                thread,
                number,
                arguments,
                (CLONE_VM | CLONE_VFORK) as u64,
                0,
            );
        }
        SYS_clone => return start_task(thread, number, arguments, u64::from(first as u32), second),
        SYS_clone3 => {
            return start_task(
                thread,
                number,
                arguments,
                read_word(first)?,
                read_word(first + 40)?,
            );
        }
        SYS_execve | SYS_execveat => return Some(exec::exec(thread, number, arguments)),
        SYS_exit_group => startup::finish(),
        SYS_mmap => return map(caller, arguments, range),
        // Code goes with the lock held, or another thread could list it again and then read it.
        SYS_munmap => {
            return engine::locked(|engine| {
                let has_code = engine.has_code_in(&range);
                engine.code.unload(&range);
                // SAFETY: the program's own call.
                has_code.then(|| unsafe { sys::call(number, arguments) })
            });
        }
        SYS_mprotect | SYS_pkey_mprotect if third as i32 != PROT_NONE => {
            engine::locked(|engine| engine.protecting(caller, range, third as i32))
        }
        SYS_mremap
            if fourth as i32 & MREMAP_FIXED != 0
                && pool::is_ours(fifth..fifth.saturating_add(third)) =>
        {
            withdraw(Reason::FixedMapping)
        }
        SYS_shmat if pool::is_ours(second..second + 1) => withdraw(Reason::FixedMapping),
        SYS_close if LOADING.load(Relaxed) => engine::locked(|engine| engine.closing(caller)),
        SYS_io_uring_setup | SYS_io_uring_enter | SYS_io_uring_register | SYS_io_setup => {
            give_up(Reason::AsyncIo)
        }
        SYS_seccomp if first as u32 <= SECCOMP_SET_MODE_FILTER => withdraw(Reason::Seccomp),
        SYS_prctl
            if matches!(
                first as i32,
                PR_SET_SECCOMP | PR_SET_MDWE | PR_SET_SYSCALL_USER_DISPATCH
            ) =>
        {
            withdraw(Reason::Seccomp)
        }
        SYS_arch_prctl if first == ARCH_SET_FS => withdraw(Reason::ForeignThread),
        _ => {}
    }
    None
}

fn give_up(reason: Reason) {
    engine::locked(|engine| {
        if engine.gave_up.is_none() {
            engine.give_up(reason);
        }
    });
}

fn start_task(
    thread: &Thread,
    number: c_long,
    arguments: [u64; 6],
    flags: u64,
    stack: u64,
) -> Option<i64> {
    let has = |flag: i32| flags & flag as u64 != 0;
    engine::locked(|engine| {
        match (has(libc::CLONE_VM), has(libc::CLONE_SETTLS)) {
            // A child without our handler would die at its first trap. Callers of `clone3` fall back on `clone`.
            _ if flags & CLONE_CLEAR_SIGHAND != 0 => return Some(-i64::from(libc::ENOSYS)),
            (true, false) if has(libc::CLONE_VFORK) => engine.prepare_vfork(thread),
            (true, true) if has(libc::CLONE_THREAD) => engine.prepare_for_threads(),
            (false, false) if stack == 0 && !has(libc::CLONE_VFORK) => {
                // With the lock held, so that the child does not inherit half a switch.
                // SAFETY: the child has a copy of everything, and goes on from here too.
                let child = unsafe { sys::call(number, arguments) };
                if child == 0 {
                    thread.id.set(sys::thread_id());
                }
                return Some(child);
            }
            _ => engine.withdraw(Reason::ForeignThread),
        }
        None
    })
}

fn map(caller: &Caller, mut arguments: [u64; 6], range: Range<u64>) -> Option<i64> {
    let (protection, flags) = (arguments[2] as i32, arguments[3] as i32);
    let fixed = flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE) != 0;
    let in_the_way = range.start != 0 && pool::is_ours(range.clone());
    if fixed || protection & libc::PROT_EXEC != 0 || pool::is_sweep_due() {
        engine::locked(|engine| {
            if fixed && in_the_way {
                engine.withdraw(Reason::FixedMapping);
            } else if flags & libc::MAP_FIXED != 0 {
                engine.code.unload(&range);
            }
            if protection & libc::PROT_EXEC != 0 {
                if engine.is_loader(caller) {
                    LOADING.store(true, Relaxed)
                } else {
                    engine.give_up(Reason::GeneratedCode)
                }
            }
            if pool::is_sweep_due() {
                engine.sweep();
            }
        });
    }
    arguments[0] = 0;
    // SAFETY: the program's own call, less a hint that the kernel is free to ignore.
    (in_the_way && !fixed).then(|| unsafe { sys::call(libc::SYS_mmap, arguments) })
}

impl Engine {
    fn is_loader(&self, caller: &Caller) -> bool {
        self.code
            .modules
            .at(caller.original)
            .is_some_and(|module| module.is_loader)
    }

    fn has_code_in(&self, range: &Range<u64>) -> bool {
        let mut modules = self.code.modules.all.iter();
        modules.any(|module| module.text.start < range.end && range.start < module.text.end)
    }

    fn protecting(&mut self, caller: &Caller, range: Range<u64>, protection: i32) {
        if self.has_code_in(&range) {
            self.withdraw(Reason::GeneratedCode);
        } else if protection & libc::PROT_EXEC != 0 && !self.is_loader(caller) {
            self.give_up(Reason::GeneratedCode);
        }
    }

    /// None of a library's code runs before its file is closed, not even an ifunc's resolver.
    fn closing(&mut self, caller: &Caller) {
        if self.is_loader(caller) {
            LOADING.store(false, Relaxed);
            if let Err(reason) = self.watch_new_code() {
                self.withdraw(reason);
            }
        }
    }
}
