//! Hands out the free objects that pools still have once the runtime has withdrawn.
//!
//! Natively that memory would serve any site with no system call, and a program that is under a
//! limit or a seccomp filter may count on it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16};

use analysis::layout::MAX_OBJECT_BYTES;
use emitter::PoolId;

use super::cursor;
use super::free::FreeList;
use crate::os::phase::DRAINING;
use crate::store::{self, Handle};

/// No pool of this size has a free object.
const NONE: PoolId = PoolId::MAX;

/// By size in words, the pool to try first.
static HINTS: [AtomicU16; MAX_OBJECT_BYTES / 8 + 1] = [const { AtomicU16::new(0) }; _];
/// Cleared where a foreign thread may share another's cursors.
pub static IS_SAFE: AtomicBool = AtomicBool::new(true);

pub fn notice_free(pool: Handle) {
    HINTS[pool.object_bytes() / 8].store(pool.id, Relaxed);
}

fn has_free_object(pool: &Handle) -> bool {
    FreeList(*pool).has_partial_group() || cursor::has_object(pool.id)
}

/// A pool with a free object of just this size.
pub fn of_size(size: usize) -> Option<PoolId> {
    let (hint, object_bytes) = (&HINTS[size.div_ceil(8)], size.next_multiple_of(8));
    let hinted = Some(hint.load(Relaxed)).filter(|&id| id != NONE && IS_SAFE.load(Relaxed))?;
    let mut pools = std::iter::once(store::get(hinted)).chain(store::all());
    let found = pools.find(|pool| pool.object_bytes() == object_bytes && has_free_object(pool));
    hint.store(found.map_or(NONE, |pool| pool.id), Relaxed);
    found.map(|pool| pool.id)
}

/// A pool with a free object that is large enough, for when the allocator underneath has nothing.
#[cold]
pub fn of_any_size(size: usize) -> Option<PoolId> {
    let is_wanted = DRAINING.load(Relaxed) && IS_SAFE.load(Relaxed);
    let fitting = store::all().filter(|pool| is_wanted && pool.object_bytes() >= size);
    Some(
        fitting
            .filter(has_free_object)
            .min_by_key(|pool| pool.stride())?
            .id,
    )
}
