//! Lets a futex work where its object is: in a record's raw field, or in a wide chunk.
//!
//! The kernel knows a futex by its address. So whoever sleeps on one is woken when its chunk moves, and
//! looks again, as futex(2) says that it must after any wake-up.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use libc::*;

use super::arguments;
use super::copies::Copies;
use crate::engine::{self, memory};
use crate::host::call::CallState;
use crate::os::phase::THREADED;
use crate::store::{self, EPOCH};

pub fn command(operation: u64) -> c_int {
    operation as c_int & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME)
}

/// For the commands that only wait or wake.
pub fn translate(copies: &mut Copies) {
    let (call, [address, operation, ..]) = (copies.call, copies.call.arguments);
    // The kernel refuses a misaligned one without looking.
    if store::containing(address).is_none_or(|pool| pool.is_pinned()) || !address.is_multiple_of(4)
    {
        return;
    }
    // With one thread nobody could wake it, and records are not aligned.
    if !THREADED.load(Relaxed) {
        copies.arguments[0] = copies.buffer(address, 4);
        return;
    }
    let epoch = EPOCH.load(SeqCst);
    let Some(place) = memory::place_of_futex(address) else {
        return;
    };
    let waits = matches!(command(operation), FUTEX_WAIT | FUTEX_WAIT_BITSET);
    if place != address {
        // No other process has these pages. A shared futex could not be woken once they are gone.
        copies.arguments[1] |= FUTEX_PRIVATE_FLAG as u64;
    } else if waits && operation as c_int & FUTEX_PRIVATE_FLAG == 0 {
        // It may be a robust mutex, for which the kernel itself wakes the shared futex.
        return arguments::hold_some(call, address, 4);
    }
    copies.arguments[0] = place;
    call.thread.call.epoch.set(epoch);
    call.thread.call.futex.store(place, SeqCst);
}

/// What the program gets for the kernel's `result`. If the futex had just moved, nobody was asleep there.
pub fn result(state: &CallState, result: u64) -> u64 {
    let is_refused = result == -EFAULT as u64 && state.futex.load(Relaxed) != 0;
    // The lock waits for the end of a conversion that is under way.
    if is_refused
        && (!engine::is_open() || engine::locked(|_| EPOCH.load(SeqCst)) != state.epoch.get())
    {
        0
    } else {
        result
    }
}
