//! The ways of the malloc family that may need the engine.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::MAX_OBJECT_BYTES;
use emitter::PoolId;
use emitter::descriptors::GROUP;

use crate::alloc::free::FreeList;
use crate::alloc::table::{self, Frame, kind};
use crate::alloc::{cursor, leftovers, sweep, underneath};
use crate::engine::{self, locked};
use crate::host::modules;
use crate::host::thread::{self, Thread};
use crate::os::phase::{DRAINING, POOLING, SEALED};
use crate::store::{self, Wide};

/// A new object and its pool, or `None` if it is for the allocator underneath.
#[inline(always)]
pub fn pooled(size: usize, frame: Frame) -> Option<(Wide, PoolId)> {
    let size = Some(size.max(1)).filter(|&size| size <= MAX_OBJECT_BYTES)?;
    let pool = match table::lookup(size, frame).map(|entry| entry.answer()) {
        Some((kind::POOL, pool)) => pool,
        _ => resolve(size, frame)?,
    };
    Some((cursor::take(pool, size).or_else(|| refill(pool))?, pool))
}

/// For a site that is not settled.
#[inline(never)]
fn resolve(size: usize, frame: Frame) -> Option<PoolId> {
    if !POOLING.load(Relaxed) {
        return leftovers::of_size(size);
    }
    let known = table::lookup(size, frame).filter(|entry| !entry.is_due());
    let (kind, pool) = known
        .map(|it| it.answer())
        .or_else(|| locked(|it| it.classify(size, frame)))?;
    match kind {
        // The loader allocates for every library that it opens.
        kind::LOADER => modules::suspect_change(),
        kind::STRESS => engine::stress::moment(Some(pool)),
        _ => {}
    }
    (kind != kind::LOADER).then_some(pool)
}

#[inline(never)]
pub fn refill(id: PoolId) -> Option<Wide> {
    let thread = thread::existing().filter(|thread| thread.is_introduced.get());
    let (thread, pool) = (thread.or_else(introduce_thread)?, store::get(id));
    while !cursor::refill(thread, pool) {
        if !grow(id) {
            return None;
        }
    }
    cursor::take(id, pool.object_bytes())
}

/// The allocator underneath sets itself up for a thread when it natively would have, because a
/// seccomp filter that comes later need not allow the calls that this takes.
#[cold]
fn introduce_thread() -> Option<&'static Thread> {
    let thread = (!SEALED.load(Relaxed)).then(engine::thread)?;
    thread.is_introduced.set(true);
    underneath::introduce_thread();
    Some(thread)
}

#[cold]
fn grow(id: PoolId) -> bool {
    POOLING.load(Relaxed) && {
        underneath::trim_if_due();
        locked(|engine| engine.grow(store::get(id)))
    }
}

/// Lets the allocator underneath have what the pools can spare.
#[inline(always)]
pub fn unpooled(size: usize, mut allocate: impl FnMut() -> *mut c_void) -> *mut c_void {
    if sweep::is_due() && POOLING.load(Relaxed) && underneath::is_growing(size) {
        locked(|engine| engine.sweep(false));
    }
    let block = allocate();
    // `realloc` returns null for a size of 0 too.
    let is_refused = block.is_null() && size > 0 && store::all().next().is_some();
    if is_refused && engine::make_room(size as u64) {
        allocate()
    } else {
        block
    }
}

/// For a program that may have threads.
#[inline(never)]
pub extern "C" fn release(id: PoolId, index: u64) {
    let pool = store::get(id);
    if POOLING.load(Relaxed) {
        return cursor::release(engine::thread(), pool, index);
    }
    // The thread may have no cursors of its own, and no way to get any.
    if !FreeList(pool).free::<true>(index / GROUP, 1 << (index % GROUP)) {
        cursor::bad_free();
    }
    leftovers::notice_free(pool);
    if DRAINING.load(Relaxed) && sweep::is_due() && !SEALED.load(Relaxed) {
        locked(|engine| engine.sweep(false));
    }
}
