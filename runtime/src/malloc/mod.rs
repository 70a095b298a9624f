//! The malloc family. Objects and blocks of cells go to pools by site, and the rest to the allocator underneath.

mod blocks;
mod classes;
pub mod heap;
pub mod inspection;
pub mod libraries;
mod slow;

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::MAX_OBJECT_BYTES;
use emitter::PoolId;
use emitter::descriptors::GROUP;

use crate::alloc::blocks::Request;
use crate::alloc::cursor::{self, bad_free};
use crate::alloc::free::FreeList;
use crate::alloc::table::{self, Frame};
use crate::alloc::{Supply, leftovers, shrinking, sweep, underneath};
use crate::engine::{self, memory};
use crate::os::phase::THREADED;
use crate::policy::blocks::SUCCEEDED_FROM;
use crate::policy::memory::is_creeping;
use crate::store::{self, Handle, Wide};
use libraries::stand_in::{self, Resizing};
use slow::{refill, unpooled};

/// Alignments up to this come from a stride that is a multiple of them.
const LARGEST_POOLED_ALIGNMENT: usize = 256;

fn to_block(object: Wide) -> *mut c_void {
    object.0 as *mut c_void
}

/// Sites are entered by their class, so a size that is none always misses the fast paths and comes here.
#[inline(always)]
fn pooled(size: usize, frame: Frame) -> Option<(Wide, PoolId)> {
    slow::pooled(classes::round(size)?, frame)
}

/// The common case alone, so that it makes no call.
///
/// # Safety
/// `frame` must be the caller's, here and in the other allocators.
pub unsafe extern "C" fn malloc(size: usize, frame: Frame) -> *mut c_void {
    if size.wrapping_sub(1) >= MAX_OBJECT_BYTES {
        return allocate_any(size, frame);
    }
    match table::known_at_once(size, frame) {
        Some(pool) => take(size, frame, pool),
        None => allocate(size, frame),
    }
}

#[inline(always)]
fn take(size: usize, frame: Frame, pool: PoolId) -> *mut c_void {
    cursor::take(pool, size).map_or_else(|| reuse(size, frame, pool), to_block)
}

/// After a garbage collection groups have few free objects each, and this is common.
#[inline(never)]
extern "C" fn reuse(size: usize, frame: Frame, pool: PoolId) -> *mut c_void {
    let object = if THREADED.load(Relaxed) {
        None
    } else {
        cursor::take_alone(pool)
    };
    object.map_or_else(|| allocate_in(size, frame, pool), to_block)
}

#[inline(never)]
extern "C" fn allocate_in(size: usize, frame: Frame, pool: PoolId) -> *mut c_void {
    match refill(pool) {
        Ok(object) => to_block(object),
        Err(Supply::Moved) => allocate(size, frame),
        Err(_) => allocate_underneath(size),
    }
}

#[inline(never)]
extern "C" fn allocate(size: usize, frame: Frame) -> *mut c_void {
    pooled(size, frame).map_or_else(|| allocate_underneath(size), |(object, _)| to_block(object))
}

#[inline(never)]
extern "C" fn allocate_any(size: usize, frame: Frame) -> *mut c_void {
    match size {
        0 => allocate(size, frame),
        _ => blocks::allocate(Request::plain(size), frame, || allocate_underneath(size)),
    }
}

fn allocate_underneath(size: usize) -> *mut c_void {
    match unpooled(size, || underneath::malloc(size)) {
        none if none.is_null() => leftovers::of_any_size(size)
            .and_then(|pool| refill(pool).ok())
            .map_or(none, to_block),
        block => block,
    }
}

/// # Safety
/// See [`malloc`].
pub unsafe extern "C" fn calloc(count: usize, size: usize, frame: Frame) -> *mut c_void {
    let bytes = count.saturating_mul(size);
    if bytes.wrapping_sub(1) < MAX_OBJECT_BYTES
        && let Some(pool) = table::known_at_once(bytes, frame)
        && let Some(object) = cursor::take(pool, bytes)
    {
        return zeroed(object, pool);
    }
    allocate_zeroed(count, size, frame)
}

#[inline(never)]
extern "C" fn allocate_zeroed(count: usize, size: usize, frame: Frame) -> *mut c_void {
    // The loader calls this for each thread's table of TLS modules, which may have any size.
    engine::notice_threads();
    let bytes = count.saturating_mul(size);
    if bytes > MAX_OBJECT_BYTES {
        let request = Request {
            bytes: bytes as u64,
            zeroed: Some(size),
        };
        return blocks::allocate(request, frame, || {
            unpooled(bytes, || underneath::calloc(count, size))
        });
    }
    if let Some((object, pool)) = pooled(bytes, frame) {
        return zeroed(object, pool);
    }
    match unpooled(bytes, || underneath::calloc(count, size)) {
        none if none.is_null() => (leftovers::of_any_size(bytes))
            .and_then(|pool| Some(zeroed(refill(pool).ok()?, pool)))
            .unwrap_or(none),
        block => block,
    }
}

#[inline(never)]
extern "C" fn zeroed(object: Wide, pool: PoolId) -> *mut c_void {
    // SAFETY: it has just been allocated.
    unsafe { memory::zero(store::get(pool), object) };
    to_block(object)
}

/// # Safety
/// `block` must be null or allocated.
pub unsafe extern "C" fn free(block: *mut c_void) {
    match store::containing(block as u64) {
        Some(pool) => release(pool, block),
        // SAFETY: the caller's.
        None => unsafe { underneath::free(block) },
    }
}

/// # Safety
/// As for [`free`].
pub unsafe extern "C" fn free_sized(block: *mut c_void, size: usize) {
    match (store::containing(block as u64), underneath::free_sized()) {
        (Some(pool), Some(_)) => release(pool, block),
        // SAFETY: here and below, the caller's.
        (None, Some(next)) => unsafe { next(block, size) },
        // SAFETY: see above. The first `free` may be the program's own, or a wrapper.
        (_, None) => unsafe { libc::free(block) },
    }
}

/// # Safety
/// As for [`free`].
pub unsafe extern "C" fn free_aligned_sized(block: *mut c_void, alignment: usize, size: usize) {
    match (
        store::containing(block as u64),
        underneath::free_aligned_sized(),
    ) {
        (Some(pool), Some(_)) => release(pool, block),
        // SAFETY: the caller's.
        (None, Some(next)) => unsafe { next(block, alignment, size) },
        // SAFETY: as in `free_sized`.
        (_, None) => unsafe { libc::free(block) },
    }
}

#[inline(always)]
fn release(pool: Handle, block: *mut c_void) {
    if pool.has_blocks() {
        return blocks::release(pool.id, block);
    }
    let Some(index) = pool.index_of(block as u64) else {
        bad_free()
    };
    if THREADED.load(Relaxed) {
        slow::release(Wide(block as u64), pool.id, index);
    } else if !FreeList(pool).free::<false>(index / GROUP, 1 << (index % GROUP)) {
        bad_free();
    } else if sweep::is_overdue() {
        slow::return_memory();
    }
}

/// For lookups that go straight to libc's symbol.
#[unsafe(naked)]
pub extern "C" fn realloc_entry() {
    std::arch::naked_asm!(".cfi_startproc", "mov rdx, rsp", "mov rcx, rbp", "jmp {}", ".cfi_endproc", sym realloc)
}

/// # Safety
/// See [`malloc`] and [`free`].
pub unsafe extern "C" fn realloc(block: *mut c_void, size: usize, frame: Frame) -> *mut c_void {
    if block.is_null() {
        // SAFETY: the caller's.
        return unsafe { malloc(size, frame) };
    }
    // SAFETY: the caller's.
    unsafe {
        match store::containing(block as u64) {
            Some(pool) => resize(block, size, frame, pool.id),
            None if size > MAX_OBJECT_BYTES => resize_large(block, size, frame),
            None => resize_underneath(block, size),
        }
    }
}

/// # Safety
/// As for [`resize_underneath`].
#[inline(never)]
unsafe extern "C" fn resize_large(block: *mut c_void, size: usize, frame: Frame) -> *mut c_void {
    // SAFETY: the caller's.
    let resize = || unsafe { resize_underneath(block, size) };
    // SAFETY: the caller's.
    match unsafe { blocks::adopt(block, size, frame) } {
        Some(moved) => moved,
        None if size as u64 >= SUCCEEDED_FROM => blocks::resize_followed(block, resize),
        None => resize(),
    }
}

/// Apart from [`resize`], so that it saves few registers: growing arrays call nothing else.
///
/// # Safety
/// `block` must come from the allocator underneath.
#[inline(never)]
unsafe extern "C" fn resize_underneath(block: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: the caller's.
    unpooled(size, move || unsafe { underneath::realloc(block, size) })
}

/// # Safety
/// As for [`realloc`], and `block` must be in pool `id`.
#[inline(never)]
unsafe extern "C" fn resize(
    block: *mut c_void,
    size: usize,
    frame: Frame,
    id: PoolId,
) -> *mut c_void {
    let pool = store::get(id);
    if pool.has_blocks() {
        // SAFETY: the caller's.
        return unsafe { blocks::resize(pool, block, size) };
    }
    if classes::are_followed() {
        return resize_as_library(block, size, id);
    }
    if size == 0 {
        release(pool, block);
        return std::ptr::null_mut();
    }
    // Programs count on shrinking in place, as glibc does, though C does not promise it.
    if size <= pool.object_bytes() {
        shrinking::count(pool, size);
        return block;
    }
    let moved = if is_creeping(pool.object_bytes(), size) {
        allocate_underneath(size)
    } else {
        // SAFETY: the caller's.
        unsafe { malloc(size, frame) }
    };
    if !moved.is_null() {
        // SAFETY: the new block is larger, and ours to fill.
        let _ = unsafe { memory::copy(moved as u64, block as u64, pool.object_bytes()) };
        release(pool, block);
    }
    moved
}

#[inline(never)]
extern "C" fn resize_as_library(block: *mut c_void, size: usize, id: PoolId) -> *mut c_void {
    let asked = Resizing {
        size,
        alignment: 1,
        always_frees: false,
    };
    // SAFETY: a stand-in comes from the allocator underneath.
    let resize = |copy| unsafe { resize_underneath(copy as *mut c_void, size) } as u64;
    stand_in::resize(store::get(id), Wide(block as u64), asked, resize) as *mut c_void
}

/// As glibc's. Another allocator's would take a pool's object for one of its own.
///
/// # Safety
/// See [`free`].
pub unsafe extern "C" fn reallocarray(
    block: *mut c_void,
    count: usize,
    size: usize,
) -> *mut c_void {
    // SAFETY: the caller's.
    unsafe { libc::realloc(block, count.saturating_mul(size)) }
}

/// # Safety
/// See [`free`].
pub unsafe extern "C" fn malloc_usable_size(block: *mut c_void) -> usize {
    match store::containing(block as u64) {
        Some(pool) if pool.has_blocks() => blocks::usable_size(pool, block),
        Some(pool) => pool.object_bytes(),
        // SAFETY: the caller's.
        None => unsafe { underneath::usable_size(block) },
    }
}

fn aligned_in_pool(alignment: usize, size: usize, frame: Frame) -> Option<(Wide, PoolId)> {
    let supported =
        alignment.is_power_of_two() && (8..=LARGEST_POOLED_ALIGNMENT).contains(&alignment);
    let size = size
        .max(1)
        .checked_next_multiple_of(alignment)
        .filter(|_| supported)?;
    let class = classes::round(size).filter(|class| class.is_multiple_of(alignment))?;
    slow::pooled(class, frame)
}

fn aligned(alignment: usize, size: usize, frame: Frame) -> Option<*mut c_void> {
    aligned_in_pool(alignment, size, frame).map(|(object, _)| to_block(object))
}

/// # Safety
/// See [`malloc`].
pub unsafe extern "C" fn memalign(alignment: usize, size: usize, frame: Frame) -> *mut c_void {
    aligned(alignment, size, frame)
        .unwrap_or_else(|| unpooled(size, || underneath::memalign(alignment, size)))
}

/// # Safety
/// See [`malloc`].
pub unsafe extern "C" fn aligned_alloc(alignment: usize, size: usize, frame: Frame) -> *mut c_void {
    aligned(alignment, size, frame)
        .unwrap_or_else(|| unpooled(size, || underneath::aligned_alloc(alignment, size)))
}

/// # Safety
/// See [`malloc`]. `result` must be writable.
pub unsafe extern "C" fn posix_memalign(
    result: *mut *mut c_void,
    alignment: usize,
    size: usize,
    frame: Frame,
) -> c_int {
    let mut error = 0;
    let block = aligned(alignment, size, frame).unwrap_or_else(|| {
        unpooled(size, || {
            let block;
            (block, error) = underneath::posix_memalign(alignment, size);
            block
        })
    });
    // SAFETY: the caller's. It may well be a field of a compressed object.
    if error == 0 && unsafe { memory::write(result as u64, &(block as u64).to_le_bytes()) }.is_err()
    {
        // SAFETY: this is the fault that the program has asked for.
        unsafe { result.write_volatile(block) };
    }
    error
}
