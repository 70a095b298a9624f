//! Each thread's count of the time that emitted code adds to it, until the next sample.

use emitter::descriptors::Local;

use super::thread;

fn place() -> *mut i32 {
    // SAFETY: the scratch area is the first part of this thread's `Local`.
    unsafe { &raw mut (*thread::scratch().cast::<Local>()).meter }
}

/// Says whether it has run out.
#[inline]
pub fn charge(nanoseconds: i32) -> bool {
    // SAFETY: this thread's own.
    unsafe {
        *place() -= nanoseconds;
        *place() < 0
    }
}

pub fn set(nanoseconds: i32) {
    // SAFETY: as above.
    unsafe { *place() = nanoseconds };
}
