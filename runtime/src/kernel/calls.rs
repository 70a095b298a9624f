//! Looks at each system call before it is made, and makes those that need more than a look.

use std::sync::atomic::Ordering::Relaxed;

use iced_x86::Register;

use super::call::Call;
use super::context::Context;
use super::copies::{self, Copies};
use super::helper::{self, Caller};
use super::table::{self, Row};
use super::{filters, futex};
use crate::engine::{self, Engine, accounts, stress};
use crate::host::dispatch;
use crate::host::thread::{self, Thread};
use crate::os::phase::WATCHING;

/// The bytes of a `syscall` instruction without prefixes. Any others come before it.
const CALL_BYTES: u64 = 2;
const MAX_INSTRUCTION_BYTES: u64 = 15;

pub fn serve(caller: &mut Caller) {
    let result = WATCHING.load(Relaxed).then(|| intercept(caller)).flatten();
    caller.rcx = result.is_some().into();
    match (result, thread::existing()) {
        (None, Some(thread)) if WATCHING.load(Relaxed) => dispatch::allow(thread),
        (_, thread) => {
            if let Some(arguments) = thread.and_then(abandon) {
                caller.set_arguments(arguments);
            }
            match result {
                Some(result) => caller.rax = result as u64,
                // The call may move the thread pointer, through which emitted code finds the runtime.
                None => caller.leave(),
            }
        }
    }
}

/// The call has been made.
pub fn returned(caller: &mut Caller) {
    if WATCHING.load(Relaxed) {
        engine::thread().run_watched();
    }
    let Some(thread) = thread::existing() else {
        return;
    };
    if awaits_return(thread, caller.original) {
        caller.set_arguments(thread.call.own_arguments.get());
        caller.rax = futex::result(&thread.call, caller.rax);
        copies::store_changes(&thread.call);
    }
    thread.call.finish();
}

/// Whether the thread has made a call with copies that ends at `address`. A child of `vfork` that is
/// killed in one leaves it behind.
pub fn awaits_return(thread: &Thread, address: u64) -> bool {
    let call = thread.call.copied_at.get();
    call != 0 && (call + CALL_BYTES..=call + MAX_INSTRUCTION_BYTES).contains(&address)
}

/// Ends a call that has not been made. Returns the program's own arguments, if it was to have others.
fn abandon(thread: &Thread) -> Option<[u64; 6]> {
    let has_copies = thread.call.copied_at.get() != 0;
    thread.call.finish();
    has_copies.then(|| thread.call.own_arguments.get())
}

/// The thread has left emitted code for the original's `context`, perhaps from a call that has not been made.
pub fn leave(thread: &Thread, context: &mut Context) {
    use Register::{R8, R9, R10, RDI, RDX, RSI};
    let address = context.instruction;
    let is_there = thread.call.copied_at.get() == address || awaits_return(thread, address);
    if let Some(arguments) = is_there.then(|| abandon(thread)).flatten() {
        for (register, argument) in [RDI, RSI, RDX, R10, R8, R9].into_iter().zip(arguments) {
            context.set(register, argument);
        }
    }
}

fn intercept(caller: &mut Caller) -> Option<i64> {
    let call = Call {
        number: (caller.rax as i32).into(),
        arguments: caller.arguments(),
        thread: engine::thread(),
        address: caller.original,
        stack_pointer: caller.stack_pointer(),
    };
    stress::moment(None);
    accounts::count_system_call();
    let row = table::row(&call);
    call.thread.signals.waiting_mask.set(None);
    row.look_at(&call);
    let result = act(&row, &call);
    if result.is_none() && WATCHING.load(Relaxed) {
        let (mut copies, state) = (Copies::new(&call), &call.thread.call);
        row.copy(&mut copies);
        if copies.arguments != call.arguments || state.futex.load(Relaxed) != 0 {
            state.copied_at.set(call.address);
            state.own_arguments.set(call.arguments);
            caller.set_arguments(copies.arguments);
        }
    }
    result
}

fn act(row: &Row, call: &Call) -> Option<i64> {
    // A signal that is waiting is handled at the call's instruction, which then runs again.
    let action = row.action.filter(|_| helper::admit_signals())?;
    if !filters::let_return(call) {
        engine::locked(Engine::seal);
        return None;
    }
    let result = action(call);
    if result.is_none() && WATCHING.load(Relaxed) {
        helper::defer_signals();
    }
    result
}
