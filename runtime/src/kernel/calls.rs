//! Looks at each system call before it is made, and makes those that need more than a look.

use std::sync::atomic::Ordering::Relaxed;

use super::call::Call;
use super::helper::{self, Caller};
use super::{arguments, table};
use crate::engine::{self, accounts, stress};
use crate::host::{dispatch, thread};
use crate::os::phase::WATCHING;

pub fn serve(caller: &mut Caller) {
    let result = WATCHING.load(Relaxed).then(|| intercept(caller)).flatten();
    caller.rcx = result.is_some().into();
    let watched = thread::existing().filter(|_| WATCHING.load(Relaxed));
    match (result, watched) {
        (Some(result), _) => caller.rax = result as u64,
        (None, Some(thread)) => dispatch::allow(thread),
        // The call may move the thread pointer, through which emitted code finds the runtime.
        (None, None) => caller.leave(),
    }
}

pub fn returned() {
    if WATCHING.load(Relaxed) {
        engine::thread().run_watched();
    }
}

fn intercept(caller: &Caller) -> Option<i64> {
    let call = Call {
        number: (caller.rax as i32).into(),
        arguments: [
            caller.rdi, caller.rsi, caller.rdx, caller.r10, caller.r8, caller.r9,
        ],
        thread: engine::thread(),
        address: caller.original,
        stack_pointer: caller.stack_pointer(),
    };
    stress::moment(None);
    accounts::count_system_call();
    let row = table::row(&call);
    for &argument in &call.arguments[..row.count] {
        arguments::pin(argument);
    }
    call.thread.signals.waiting_mask.set(None);
    row.contents.inspect(|contents| contents(&call));
    // A signal that is waiting is handled at the call's instruction, which then runs again.
    row.action.filter(|_| helper::admit_signals())?(&call)
}
