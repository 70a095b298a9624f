//! The calls with which the program sets and reads what it believes of its signals.

use libc::{EFAULT, SIG_BLOCK, SIG_SETMASK, SIG_UNBLOCK, SS_ONSTACK, stack_t};

use super::call::Call;
use super::delivery;
use crate::engine::{self, memory};
use crate::host::signals::{Action, KEPT, UNBLOCKABLE, bit};
use crate::os::sys::{self, address_of};

/// # Safety
/// Any bytes must make a valid `T`.
unsafe fn argument<T>(address: u64) -> Result<Option<T>, i32> {
    // SAFETY: the caller's.
    (address != 0)
        .then(|| unsafe { memory::read_value(address) }.or(Err(EFAULT)))
        .transpose()
}

/// Writes the call's answer at `address`, and returns its result.
fn answer<const N: usize>(address: u64, words: Result<[u64; N], i32>) -> Option<i64> {
    let written = words.and_then(|words| match address {
        0 => Ok(()),
        // SAFETY: the program has asked for its answer there.
        _ => unsafe { memory::write(address, words.map(u64::to_le_bytes).as_flattened()) }
            .or(Err(EFAULT)),
    });
    Some(written.map_or_else(|error| -i64::from(error), |()| 0))
}

fn optional_word(address: u64) -> Option<u64> {
    (address != 0).then(|| memory::read_word(address))?
}

fn wait_with(call: &Call, mask: u64) {
    call.thread.signals.waiting_mask.set(optional_word(mask));
}

/// The thread has the mask in this argument for as long as it waits.
pub fn waits_with<const AT: usize>(call: &Call) {
    wait_with(call, call.arguments[AT]);
}

/// `pselect6` has no argument left for the mask, and points to it.
pub fn selects(call: &Call) {
    if let Some(mask) = optional_word(call.arguments[5]) {
        wait_with(call, mask);
    }
}

pub fn sigaction(call: &Call) -> Option<i64> {
    let [signal, new, old, size, ..] = call.arguments;
    let signal = Some(signal as i32)
        .filter(|&it| (1..=64).contains(&it) && bit(it) & UNBLOCKABLE == 0 && size == 8)?;
    // SAFETY: an action is plain numbers.
    let was = unsafe { argument::<Action>(new) }.map(|new| {
        engine::locked(|engine| {
            let action = engine.actions.get(call.thread, signal);
            let was = action.words();
            if let Some(new) = new {
                *action = new.cleaned();
                action.install_wrapped(signal);
            }
            was
        })
    });
    answer(old, was)
}

pub fn sigprocmask(call: &Call) -> Option<i64> {
    let (thread, [how, new, old, size, ..]) = (call.thread, call.arguments);
    let was_blocked = thread.believed(|believed| believed.blocked);
    // SAFETY: a mask is a number.
    let new = unsafe { argument::<u64>(new) }.ok().filter(|_| size == 8)?;
    let named = new.unwrap_or(0) & KEPT;
    let (how, blocked) = match how as i32 {
        _ if was_blocked | named == 0 => return None,
        _ if new.is_none() => (SIG_BLOCK, was_blocked),
        SIG_BLOCK => (SIG_BLOCK, was_blocked | named),
        SIG_UNBLOCK => (SIG_UNBLOCK, was_blocked & !named),
        SIG_SETMASK => (SIG_SETMASK, named),
        _ => return None,
    };
    thread.believed(|believed| believed.blocked = blocked);
    let was = sys::change_signal_mask(how, new.unwrap_or(0) & !KEPT);
    let result = answer(old, Ok([was | was_blocked]));
    thread.release_pending();
    result
}

pub fn sigpending(call: &Call) -> Option<i64> {
    let [set, size, ..] = call.arguments;
    let held = Some(call.thread.believed(|believed| believed.pending_set()));
    let (held, mut pending) = (held.filter(|&held| held != 0 && size == 8)?, 0u64);
    // SAFETY: fills a local.
    unsafe { sys::call(libc::SYS_rt_sigpending, [address_of(&raw mut pending), 8]) };
    answer(set, Ok([pending | held]))
}

pub fn sigtimedwait(call: &Call) -> Option<i64> {
    let [set, result, _, size, ..] = call.arguments;
    let set = memory::read_word(set).filter(|_| size == 8)?;
    let info = call.thread.believed(|it| it.take_pending(set))?;
    // SAFETY: a siginfo is 128 bytes, and its padding is a field here.
    let words: [u64; 16] = unsafe { std::mem::transmute(info) };
    answer(result, Ok(words)).map(|error| if error < 0 { error } else { info.signal.into() })
}

/// From a handler that was running when watching began: later ones return through ours.
pub fn sigreturn(call: &Call) -> Option<i64> {
    // SAFETY: the program has asked the kernel to take a frame from there.
    unsafe { delivery::return_to(call.stack_pointer) }
}

pub fn sigaltstack(call: &Call) -> Option<i64> {
    // SAFETY: a stack_t is plain numbers.
    let was = unsafe { argument::<stack_t>(call.arguments[0]) }.and_then(|new| {
        call.thread.believed(|believed| {
            let (stack, is_on) = (believed.stack, believed.is_on_stack(call.stack_pointer));
            let flags = stack.ss_flags | if is_on { SS_ONSTACK } else { 0 };
            new.map_or(Ok(()), |new| believed.set_stack(new, call.stack_pointer))?;
            let (start, size) = (stack.ss_sp as u64, stack.ss_size as u64);
            Ok([start, u64::from(flags as u32), size])
        })
    });
    answer(call.arguments[1], was)
}
