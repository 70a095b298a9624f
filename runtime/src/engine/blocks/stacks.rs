//! Keeps a block wide that the program uses as a stack.

use analysis::reason::Reason;

use crate::engine::Engine;
use crate::os::{guarded, sys};
use crate::store::{self, Handle};

fn unpinned(address: u64) -> Option<Handle> {
    store::containing(address).filter(|pool| pool.has_blocks() && !pool.is_pinned())
}

/// Whether a stack at this address could be hidden.
#[inline]
pub fn endangers(stack: u64) -> bool {
    unpinned(stack).is_some()
}

/// The program has a stack at this address. Nothing can run there unless all of it stays wide.
pub fn pin_stack(engine: &mut Engine, stack: u64) {
    if let Some(pool) = unpinned(stack) {
        engine.pin(pool, Reason::Stack);
        engine.policy.set_wide(pool.id, Some(Reason::Stack));
    }
}

/// A thread must not block signals while it runs on such a stack. The handler of any fault has a stack of its
/// own, and pins the pool.
#[inline]
pub(in crate::engine) fn protect_own_stack() {
    let here = 0u8;
    if endangers(sys::address_of(&here)) {
        // SAFETY: a pool of blocks is pinned unless the runtime watches, and then the fault is caught.
        unsafe { guarded::load(store::NOWHERE, 1) };
    }
}
