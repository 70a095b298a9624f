//! The ways of the malloc family that may need the engine.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::MAX_OBJECT_BYTES;
use emitter::PoolId;
use emitter::descriptors::GROUP;

use super::heap;
use crate::alloc::free::FreeList;
use crate::alloc::table::{self, Frame, kind};
use crate::alloc::{Supply, cursor, leftovers, sweep, underneath};
use crate::engine::{self, Engine, locked};
use crate::host::modules;
use crate::host::thread::{self, Thread};
use crate::os::phase::{DRAINING, POOLING, SEALED};
use crate::policy::memory::SWEPT_AT_ONCE;
use crate::store::{self, Wide};

/// A new object and its pool, or `None` if it is for the allocator underneath.
#[inline(always)]
pub fn pooled(size: usize, frame: Frame) -> Option<(Wide, PoolId)> {
    let size = Some(size.max(1)).filter(|&size| size <= MAX_OBJECT_BYTES)?;
    loop {
        let pool = match table::lookup(size, frame).map(|entry| entry.answer()) {
            Some((kind::POOL, pool)) => pool,
            Some((kind::UNDERNEATH, _)) => return None,
            _ => resolve(size, frame)?,
        };
        match cursor::take(pool, size).map_or_else(|| refill(pool), Ok) {
            Err(Supply::Moved) => {}
            object => return Some((object.ok()?, pool)),
        }
    }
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
    (!matches!(kind, kind::LOADER | kind::UNDERNEATH)).then_some(pool)
}

#[inline(never)]
pub fn refill(id: PoolId) -> Result<Wide, Supply> {
    let thread = thread::existing().filter(|thread| thread.is_introduced.get());
    let thread = thread.or_else(introduce_thread).ok_or(Supply::Refused)?;
    let pool = store::get(id);
    while !cursor::refill(thread, pool) {
        match supply(id) {
            Supply::Grown => {}
            other => return Err(other),
        }
    }
    cursor::take(id, pool.object_bytes()).ok_or(Supply::Refused)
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
fn supply(id: PoolId) -> Supply {
    if !POOLING.load(Relaxed) {
        return Supply::Refused;
    }
    underneath::trim_if_due();
    locked(|engine| engine.supply(store::get(id)))
}

/// Lets the allocator underneath have what the pools can spare.
#[inline(always)]
pub fn unpooled(size: usize, mut allocate: impl FnMut() -> *mut c_void) -> *mut c_void {
    if sweep::is_due() {
        sweep_before(size);
    }
    match allocate() {
        none if none.is_null() => retry(size, allocate),
        block => {
            heap::notice(block);
            block
        }
    }
}

#[inline(never)]
fn sweep_before(size: usize) {
    if POOLING.load(Relaxed) && underneath::is_growing(size) {
        locked(|engine| engine.sweep(SWEPT_AT_ONCE.max(size as u64)));
    }
}

#[cold]
#[inline(never)]
fn retry(size: usize, mut allocate: impl FnMut() -> *mut c_void) -> *mut c_void {
    // `realloc` returns null for a size of 0 too.
    if size > 0 && store::all().next().is_some() && engine::make_room(size as u64) {
        allocate()
    } else {
        std::ptr::null_mut()
    }
}

/// For a program that may have threads. It takes more registers than one without should have to save.
#[inline(never)]
pub extern "C" fn release(object: Wide, id: PoolId, index: u64) {
    match thread::existing().filter(|_| POOLING.load(Relaxed) && !sweep::is_overdue()) {
        Some(thread) => cursor::release(thread, store::get(id), object, index),
        None => release_seldom(id, index),
    }
}

#[cold]
#[inline(never)]
extern "C" fn release_seldom(id: PoolId, index: u64) {
    let pool = store::get(id);
    if POOLING.load(Relaxed) {
        cursor::release(engine::thread(), pool, pool.address(index), index);
        return return_memory();
    }
    // The thread may have no cursors of its own, and no way to get any.
    if !FreeList(pool).free::<true>(index / GROUP, 1 << (index % GROUP)) {
        cursor::bad_free();
    }
    leftovers::notice_free(pool);
    if DRAINING.load(Relaxed) && sweep::is_due() && !SEALED.load(Relaxed) {
        locked(|engine| engine.sweep(u64::MAX));
    }
}

/// Lets the kernel have what the program has freed, if that is overdue.
#[cold]
#[inline(never)]
pub extern "C" fn return_memory() {
    if sweep::is_overdue() && POOLING.load(Relaxed) {
        locked(Engine::return_memory);
    }
}
