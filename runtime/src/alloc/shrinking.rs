//! Notices sites whose blocks `realloc` shrinks, and leaves them to the allocator underneath.
//!
//! An object shrinks in place and keeps its whole stride, where glibc would reuse what is cut off.

use std::mem::replace;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::stride_of;
use analysis::reason::Reason;
use emitter::descriptors::MAX_POOLS;

use super::sites::Origin;
use super::table;
use crate::policy::Policy;
use crate::policy::memory::{JUDGED_FROM, is_wasteful};
use crate::store::Handle;

/// By pool, the bytes that have been cut off since it was last judged. Counts may be lost in a race,
/// which only delays the verdict.
static CUT: [AtomicU64; MAX_POOLS] = [const { AtomicU64::new(0) }; _];

fn cut_off(pool: Handle) -> &'static AtomicU64 {
    &CUT[usize::from(pool.id) % MAX_POOLS]
}

/// An object of `pool` has been shrunk to `size`.
#[inline]
pub fn count(pool: Handle, size: usize) {
    if let bytes @ 1.. = pool.stride() - stride_of(size) {
        let cut = cut_off(pool);
        cut.store(cut.load(Relaxed) + bytes as u64, Relaxed);
    }
}

/// `pool` is about to grow. Says whether its sites have left instead.
pub(super) fn review(pool: Handle, origin: &mut Origin, policy: &mut Policy) -> bool {
    if origin.is_abandoned || pool.wide_bytes() < origin.judged_bytes + JUDGED_FROM {
        return false;
    }
    let added = pool.wide_bytes() - replace(&mut origin.judged_bytes, pool.wide_bytes());
    if !is_wasteful(cut_off(pool).swap(0, Relaxed), added) {
        return false;
    }
    origin.is_abandoned = true;
    table::send_underneath(&origin.keys);
    policy.set_wide(pool.id, Some(Reason::Shrunk));
    true
}
