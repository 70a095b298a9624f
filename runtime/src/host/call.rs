//! What a thread's system call leaves to be done when it returns.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

/// All zeros is a valid one, with no call under way.
pub struct CallState {
    /// Where the call is in the original program, if it is made with other arguments than its own. Else 0.
    pub copied_at: Cell<u64>,
    pub own_arguments: Cell<[u64; 6]>,
    /// The room for copies of the call's buffers, which is mapped when it is first needed, and how much is in use.
    pub room: Cell<u64>,
    pub used: Cell<u64>,
    /// The address that the kernel is given for a futex that may move, or 0, and the epoch at which it was there.
    pub futex: AtomicU64,
    pub epoch: Cell<u64>,
    /// How many calls have ended.
    pub finished: AtomicU64,
    /// The handlers that are running on top of a call which the runtime is making. Their calls do not count.
    pub interruptions: Cell<u32>,
}

impl CallState {
    #[inline]
    pub fn finish(&self) {
        self.copied_at.set(0);
        self.used.set(0);
        self.futex.store(0, Relaxed);
        if self.interruptions.get() == 0 {
            (self.finished).store(self.finished.load(Relaxed) + 1, Release);
        }
    }
}
