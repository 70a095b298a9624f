//! Gives huge pages to glibc's heap while the program fills it.
//!
//! The heap grows by about 128 KiB at a time, so the kernel never has a whole huge page of it to fault in. Asking glibc for
//! larger steps would end its adapting of the threshold for `mmap`.

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::alloc::underneath;
use crate::engine::locked;
use crate::os::phase::{POOLING, THREADED};
use crate::os::sys::{self, HUGE_PAGE};
use crate::os::{bounds, pages, room};
use crate::policy::memory::HEAP_HUGE_FROM;

/// No block is there, nor within [`NEAR`] after it.
const NEVER: u64 = 1 << 63;
/// A block that is further above the heap has a mapping of its own.
const NEAR: u64 = 1 << 30;

/// The heap is looked at again when a block starts above this.
static NEXT_LOOK: AtomicU64 = AtomicU64::new(NEVER);

pub fn follow() {
    if underneath::is_glibc() {
        NEXT_LOOK.store(bounds::program_break() + HEAP_HUGE_FROM, Relaxed);
    }
}

/// glibc has just handed out `block`.
#[inline(always)]
pub(super) fn notice(block: *mut c_void) {
    if (block as u64).wrapping_sub(NEXT_LOOK.load(Relaxed)) < NEAR {
        look(block as u64);
    }
}

#[cold]
#[inline(never)]
extern "C" fn look(block: u64) {
    NEXT_LOOK.store(NEVER, Relaxed);
    // Another thread's blocks would come from a heap of its own.
    if !POOLING.load(Relaxed) || THREADED.load(Relaxed) || room::has_limit() {
        return;
    }
    let Some(end) = Some(bounds::program_break()).filter(|&end| block < end) else {
        return;
    };
    let page = end & !(HUGE_PAGE - 1);
    let is_wanted = locked(|engine| {
        let is_full = pages::is_mostly_written(page - HUGE_PAGE..page);
        engine.policy.heap.wants_huge_page(is_full)
    });
    if is_wanted && underneath::stretch_heap_to(page + HUGE_PAGE) {
        // SAFETY: this advice changes no contents.
        unsafe { sys::advise(page, HUGE_PAGE, libc::MADV_COLLAPSE) };
    }
    NEXT_LOOK.store(page + HUGE_PAGE, Relaxed);
}
