//! The malloc family, for sizes that are too large for objects.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::slow::unpooled;
use crate::alloc::blocks::{Request, are_planned, carving, sizes};
use crate::alloc::cursor::bad_free;
use crate::alloc::table::{self, Frame, kind};
use crate::alloc::underneath;
use crate::engine::blocks::{self, Resized, bulk, huge_pages, sites, supply};
use crate::engine::{self, Engine, locked, memory};
use crate::os::phase::{POOLING, SEALED};
use crate::policy::blocks::{SUCCEEDED_FROM, is_successor};
use crate::store::{self, Handle};

#[inline(always)]
fn are_pooled() -> bool {
    sizes().is_some() && POOLING.load(Relaxed)
}

/// `otherwise` asks the allocator underneath.
#[inline(always)]
pub fn allocate(
    request: Request,
    frame: Frame,
    otherwise: impl FnOnce() -> *mut c_void,
) -> *mut c_void {
    let otherwise = || match request.bytes >= SUCCEEDED_FROM {
        true => followed(otherwise(), frame),
        false => otherwise(),
    };
    if !are_pooled() {
        return otherwise();
    }
    let answer = table::lookup(request.class(), frame).map(|entry| entry.answer());
    let pool = answer.filter(|it| it.0 == kind::BLOCKS).map(|it| it.1);
    if (pool.is_some() || answer.is_none() && (request.is_large() || are_planned()))
        && let Some(block) = allocate_in_pool(request, frame, pool)
    {
        return block as *mut c_void;
    }
    let block = otherwise();
    let is_unsettled = answer.is_none_or(|it| it.0 == kind::NOTED);
    let growth = underneath::take_growth().filter(|&(_, is_peak)| is_peak || is_unsettled);
    let each = (is_unsettled && sizes().is_some_and(|it| it.is_eager)).then_some(0);
    if let Some(growth) = growth.map(|it| it.0).or(each) {
        note(request, frame, block, growth);
    }
    block
}

#[inline(never)]
fn allocate_in_pool(request: Request, frame: Frame, known: Option<emitter::PoolId>) -> Option<u64> {
    underneath::trim_if_due();
    let block = locked(|engine| blocks::allocate(engine, request, frame, known));
    engine::stress::moment(known);
    block
}

#[cold]
fn followed(block: *mut c_void, frame: Frame) -> *mut c_void {
    if let Some(mapping) = underneath::mapping_of(block).filter(|_| POOLING.load(Relaxed)) {
        locked(|engine| huge_pages::follow(engine, frame, mapping));
    }
    block
}

/// For a large `realloc` of a block of the allocator underneath, which `resize` does.
#[cold]
pub fn resize_followed(block: *mut c_void, resize: impl FnOnce() -> *mut c_void) -> *mut c_void {
    let (earlier, resized) = (underneath::mapping_of(block), resize());
    if let Some((earlier, new)) = earlier.zip(underneath::mapping_of(resized))
        && let kept = earlier.end - earlier.start
        && is_successor(kept, new.end - new.start)
        && POOLING.load(Relaxed)
    {
        locked(|_| huge_pages::advise(new.start..new.start + kept, new));
    }
    resized
}

#[cold]
fn note(request: Request, frame: Frame, block: *mut c_void, growth: u64) {
    if !block.is_null() {
        locked(|engine| sites::note(engine, request, frame, block as u64, growth));
    }
}

/// For `realloc` of a block of the allocator underneath. Returns it if it has been moved to a pool.
///
/// # Safety
/// As for `realloc`.
#[inline(always)]
pub unsafe fn adopt(block: *mut c_void, size: usize, frame: Frame) -> Option<*mut c_void> {
    let sizes = sizes().filter(|it| size as u64 >= it.large && POOLING.load(Relaxed))?;
    // SAFETY: the caller's.
    let old = unsafe { underneath::usable_size(block) };
    let request = Request::plain(size);
    let answer = table::lookup(request.class(), frame).map(|entry| entry.answer().0);
    (old < size && sizes.affords_copy(old as u64) && answer != Some(kind::UNDERNEATH))
        .then_some(())?;
    // SAFETY: the caller's.
    unsafe { move_to_pool(block as u64..block as u64 + old as u64, request, frame) }
}

/// # Safety
/// As for `realloc`.
#[cold]
unsafe fn move_to_pool(old: Range<u64>, request: Request, frame: Frame) -> Option<*mut c_void> {
    let new = locked(|engine| blocks::adopt(engine, request, frame, old.clone()))?;
    // SAFETY: the new block is larger, and the old one is the caller's to free.
    unsafe {
        copy(new, old.clone());
        underneath::free(old.start as *mut c_void);
    }
    store::containing(new).inspect(|&pool| locked(|engine| supply::compress_soon(engine, pool)));
    Some(new as *mut c_void)
}

/// # Safety
/// Both must be blocks of the caller's.
unsafe fn copy(to: u64, from: Range<u64>) {
    let len = from.end - from.start;
    // SAFETY: the caller's.
    unsafe {
        if !bulk::copy(to, from.start, len) {
            _ = memory::copy(to, from.start, len as usize);
        }
    }
}

/// Under the program's filter the runtime makes no system call, and has no handler that could want the lock.
fn with_engine<T>(work: impl FnOnce(&mut Engine) -> T) -> T {
    match SEALED.load(Relaxed) {
        true => engine::locked_in_handler(work),
        false => locked(work),
    }
}

fn find(pool: Handle, block: *mut c_void) -> Range<u64> {
    with_engine(|engine| supply::block_at(engine, pool, block as u64)).unwrap_or_else(|| bad_free())
}

pub fn usable_size(pool: Handle, block: *mut c_void) -> usize {
    let block = find(pool, block);
    (block.end - block.start) as usize
}

pub fn live_bytes() -> u64 {
    match store::all().any(Handle::has_blocks) {
        true => with_engine(supply::live_bytes),
        false => 0,
    }
}

#[inline(never)]
pub extern "C" fn release(id: emitter::PoolId, block: *mut c_void) {
    // Under a filter, neither its memory nor its place could be used again.
    if !SEALED.load(Relaxed)
        && !locked(|engine| blocks::release(engine, store::get(id), block as u64))
    {
        bad_free();
    }
}

/// # Safety
/// As for `realloc`.
pub unsafe fn resize(pool: Handle, block: *mut c_void, size: usize) -> *mut c_void {
    if carving::fits_at_once(pool, block as u64, size as u64) {
        return block;
    }
    if size == 0 {
        release(pool.id, block);
        return std::ptr::null_mut();
    }
    if POOLING.load(Relaxed) {
        engine::stress::moment(Some(pool.id));
    }
    let old = find(pool, block);
    let resized = match SEALED.load(Relaxed) {
        true if size as u64 <= old.end - old.start => Resized::InPlace,
        true => Resized::Elsewhere,
        false => locked(|engine| blocks::resize(engine, pool, old.clone(), size as u64)),
    };
    // SAFETY: the new block is larger, and ours to fill.
    let moved = unsafe {
        match resized {
            Resized::InPlace => return block,
            Resized::Into(new) => {
                bulk::move_block(pool, new, old);
                new as *mut c_void
            }
            Resized::Elsewhere => {
                let new = unpooled(size, || underneath::malloc(size));
                if new.is_null() {
                    return new;
                }
                copy(new as u64, old);
                new
            }
        }
    };
    release(pool.id, block);
    moved
}
