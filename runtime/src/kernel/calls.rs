//! Looks at each system call before it is made, and makes those that need more than a look.
#![allow(non_upper_case_globals, reason = "libc spells the calls so")]

use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use libc::c_long;

use super::helper::{self, Caller};
use super::{arguments, delivery, dispatch, exec, locking, memory, restrictions, signals, tasks};
use crate::engine::{self, WATCHING};
use crate::pool::access::read_word;
use crate::thread::{self, Thread};
use crate::{startup, stress};

const ARCH_SET_FS: u64 = 0x1002;

pub struct Call<'a> {
    pub number: c_long,
    pub arguments: [u64; 6],
    pub thread: &'static Thread,
    pub caller: &'a Caller,
}

/// Returns the call's result, or `None` if emitted code is still to make it.
type Action = fn(&Call) -> Option<i64>;

pub fn serve(caller: &mut Caller) {
    let result = WATCHING.load(Relaxed).then(|| intercept(caller)).flatten();
    caller.rcx = result.is_some().into();
    match (
        result,
        thread::existing().filter(|_| WATCHING.load(Relaxed)),
    ) {
        (Some(result), _) => caller.rax = result as u64,
        (None, Some(thread)) => dispatch::allow(thread),
        // The call may move the thread pointer, through which emitted code finds the runtime.
        (None, None) => caller.leave(),
    }
}

pub fn returned() {
    if WATCHING.load(Relaxed) {
        thread::current().run_watched();
    }
}

fn intercept(caller: &Caller) -> Option<i64> {
    let call = Call {
        number: c_long::from(caller.rax as i32),
        arguments: [
            caller.rdi, caller.rsi, caller.rdx, caller.r10, caller.r8, caller.r9,
        ],
        thread: thread::current(),
        caller,
    };
    stress::moment(None);
    if call.number != libc::SYS_mmap {
        arguments::pin_all(call.number, call.arguments);
    }
    call.thread.signals.waiting_mask.set(waiting_mask(&call));
    let action = action_for(&call)?;
    // A signal that is waiting is handled at the call's instruction, which then runs again.
    helper::admit_signals().then(|| action(&call))?
}

/// The signal mask that the thread has while it waits in this call, if that is another.
fn waiting_mask(call: &Call) -> Option<u64> {
    use libc::*;
    let [first, _, _, fourth, fifth, sixth] = call.arguments;
    let address = match call.number {
        SYS_rt_sigsuspend => first,
        SYS_ppoll => fourth,
        SYS_epoll_pwait | SYS_epoll_pwait2 => fifth,
        SYS_pselect6 if sixth != 0 => read_word(sixth)?,
        _ => return None,
    };
    (address != 0).then(|| read_word(address))?
}

fn action_for(call: &Call) -> Option<Action> {
    use libc::*;
    Some(match call.number {
        SYS_rt_sigaction => |call| signals::sigaction(call.thread, call.arguments).map(as_result),
        SYS_rt_sigprocmask => {
            |call| signals::sigprocmask(call.thread, call.arguments).map(as_result)
        }
        SYS_rt_sigpending => |call| signals::sigpending(call.thread, call.arguments).map(as_result),
        SYS_rt_sigtimedwait if call.thread.has_pending() => {
            |call| signals::sigtimedwait(call.thread, call.arguments)
        }
        // From a handler that was running when watching began: later ones return through ours.
        SYS_rt_sigreturn => |call| Some(delivery::return_to(call.caller.stack_pointer())),
        SYS_sigaltstack => |call| {
            let stack_pointer = call.caller.stack_pointer();
            Some(as_result(signals::sigaltstack(
                call.thread,
                call.arguments,
                stack_pointer,
            )))
        },
        SYS_fork | SYS_vfork | SYS_clone | SYS_clone3 => tasks::start,
        SYS_execve | SYS_execveat => {
            |call| Some(exec::exec(call.thread, call.number, call.arguments))
        }
        SYS_exit_group => |_| {
            startup::finish();
            None
        },
        SYS_mmap => memory::map,
        SYS_munmap => memory::unmap,
        SYS_mremap => memory::remap,
        SYS_mprotect | SYS_pkey_mprotect => memory::protect,
        SYS_brk => memory::move_break,
        SYS_shmat => memory::attach,
        SYS_setrlimit | SYS_prlimit64 => memory::set_limit,
        SYS_mlockall => |call| locking::lock_all(call.arguments[0]),
        SYS_close if memory::is_loading() => memory::close,
        SYS_io_uring_setup | SYS_io_uring_enter | SYS_io_uring_register | SYS_io_setup => |_| {
            give_up(Reason::AsyncIo);
            None
        },
        SYS_seccomp | SYS_prctl => |call| {
            let [first, second, third, ..] = call.arguments;
            restrictions::prepare(call.number, [first, second, third]);
            None
        },
        SYS_arch_prctl if call.arguments[0] == ARCH_SET_FS => |_| {
            engine::locked(|engine| engine.withdraw(Reason::ForeignThread));
            None
        },
        _ => return None,
    })
}

fn as_result(result: Result<(), i32>) -> i64 {
    result.map_or_else(|error| -i64::from(error), |()| 0)
}

pub fn give_up(reason: Reason) {
    engine::locked(|engine| {
        if engine.gave_up.is_none() {
            engine.give_up(reason);
        }
    });
}
