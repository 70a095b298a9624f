//! The size classes of the allocator underneath, where it tells them to programs.
//!
//! A program may use all of the bytes that `nallocx` promises, and count its memory by usable sizes. So
//! a pooled object is as large as the library's block would be. The bytes that stay unused cost a record nothing.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::{MAX_OBJECT_BYTES, stride_of};

/// `nallocx`, or a function that takes only its size.
pub type Ask = extern "C" fn(size: usize, flags: i32) -> usize;

const UNASKED: u16 = 0;
const UNPOOLED: u16 = 1;

static ASK: OnceLock<Ask> = OnceLock::new();
/// By size in words. Filled as needed, because the library cannot be called before libc has started.
static CLASSES: [AtomicU16; MAX_OBJECT_BYTES / 8 + 1] = [const { AtomicU16::new(UNASKED) }; _];

pub fn follow(ask: Ask) {
    ASK.get_or_init(|| ask);
}

#[inline(always)]
pub fn are_followed() -> bool {
    ASK.get().is_some()
}

/// The size of the object for a request, unless that should not be pooled.
#[inline(always)]
pub fn round(size: usize) -> Option<usize> {
    let Some(&ask) = ASK.get() else {
        return Some(size);
    };
    let words = size.div_ceil(8).max(1);
    let class = match CLASSES.get(words)?.load(Relaxed) {
        UNASKED => learn(ask, words),
        class => class,
    };
    (class != UNPOOLED).then_some(class.into())
}

#[cold]
fn learn(ask: Ask, words: usize) -> u16 {
    let class = ask(8 * words, 0);
    // In a stride that is larger than its class, an object would take more than it does natively.
    let is_pooled = (8 * words..=MAX_OBJECT_BYTES).contains(&class) && stride_of(class) == class;
    let class = if is_pooled { class as u16 } else { UNPOOLED };
    CLASSES[words].store(class, Relaxed);
    class
}
