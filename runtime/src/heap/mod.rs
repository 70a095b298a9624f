//! The malloc family. Small objects go to pools by site, and the rest to the allocator underneath.

pub mod inspection;
pub mod leftovers;
pub mod sites;
pub mod symbols;
pub mod underneath;

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::{MAX_OBJECT_BYTES, stride_of};
use emitter::PoolId;
use emitter::descriptors::{Cursor, MAX_POOLS};

use crate::engine::{self, Engine, POOLING, SEALED};
use crate::pool::{self, GROUP, Handle, access};
use crate::thread::{self, Thread};
use crate::{file, kernel};

/// Alignments up to this come from a stride that is a multiple of them.
const LARGEST_POOLED_ALIGNMENT: usize = 256;

/// An allocator's stack and frame pointers as it is entered. The first points at its return address.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Frame {
    stack: u64,
    frame: u64,
}

/// A new object and its pool, or `None` if it is for the allocator underneath.
#[inline(always)]
fn pooled(size: usize, frame: Frame) -> Option<(u64, PoolId)> {
    if size > MAX_OBJECT_BYTES {
        return None;
    }
    let size = size.max(1);
    let pool = sites::known(size, frame).or_else(|| sites::resolve(size, frame))?;
    from_cursor(pool, size)
        .or_else(|| refill(pool))
        .map(|address| (address, pool))
}

#[inline(always)]
fn from_cursor(pool: PoolId, size: usize) -> Option<u64> {
    let cursor = &thread::existing()?.cursors[usize::from(pool) % MAX_POOLS];
    let free = Some(cursor.free.get()).filter(|&free| free != 0)?;
    cursor.free.set(free & (free - 1));
    Some(cursor.start.get() + u64::from(free.trailing_zeros()) * stride_of(size) as u64)
}

#[inline(never)]
fn refill(id: PoolId) -> Option<u64> {
    let thread = thread::existing().filter(|thread| thread.is_introduced.get());
    let thread = thread.or_else(introduce_thread)?;
    let (pool, cursor) = (pool::get(id), &thread.cursors[usize::from(id)]);
    flush(pool, cursor);
    // A cursor that came from a thread that has ended may have objects left.
    while cursor.free.get() == 0 {
        match pool.take_group() {
            Some((number, free)) => {
                cursor.start.set(pool.address(number * GROUP));
                cursor.first.set((number * GROUP) as u32);
                cursor.free.set(free);
            }
            None => grow(id)?,
        }
    }
    from_cursor(id, pool.object_bytes())
}

/// The allocator underneath sets itself up for a thread when it natively would have, because a
/// seccomp filter that comes later need not allow the calls that this takes.
#[cold]
fn introduce_thread() -> Option<&'static Thread> {
    (!SEALED.load(Relaxed)).then_some(())?;
    let thread = thread::current();
    thread.is_introduced.set(true);
    underneath::introduce_thread();
    Some(thread)
}

fn unpooled(size: usize) -> *mut c_void {
    match underneath::malloc(size) {
        block if block.is_null() => leftovers::of_any_size(size).and_then(refill).unwrap_or(0) as _,
        block => block,
    }
}

fn unpooled_zeroed(count: usize, size: usize) -> *mut c_void {
    match underneath::calloc(count, size) {
        block if block.is_null() => leftovers::of_any_size(count.saturating_mul(size))
            .and_then(|pool| Some(zeroed(refill(pool)?, pool)))
            .unwrap_or(block),
        block => block,
    }
}

#[cold]
fn grow(id: PoolId) -> Option<()> {
    POOLING.load(Relaxed).then_some(())?;
    underneath::trim_if_due();
    engine::locked(|engine| engine.grow(id))
}

/// The common case alone, so that it needs no stack frame.
///
/// # Safety
/// `frame` must be the caller's, here and in the other allocators.
pub unsafe extern "C" fn malloc(size: usize, frame: Frame) -> *mut c_void {
    if size.wrapping_sub(1) < MAX_OBJECT_BYTES
        && let Some(pool) = sites::known_at_once(size, frame)
    {
        return from_cursor(pool, size)
            .map_or_else(|| allocate_in(pool, size), |address| address as *mut c_void);
    }
    allocate(size, frame)
}

/// After a garbage collection groups have few free objects each, and this is common.
#[inline(never)]
extern "C" fn allocate_in(pool: PoolId, size: usize) -> *mut c_void {
    refill(pool).map_or_else(|| unpooled(size), |address| address as *mut c_void)
}

#[inline(never)]
extern "C" fn allocate(size: usize, frame: Frame) -> *mut c_void {
    pooled(size, frame).map_or_else(|| unpooled(size), |(address, _)| address as *mut c_void)
}

/// # Safety
/// See [`malloc`].
pub unsafe extern "C" fn calloc(count: usize, size: usize, frame: Frame) -> *mut c_void {
    let bytes = count.saturating_mul(size);
    if bytes.wrapping_sub(1) < MAX_OBJECT_BYTES
        && let Some(pool) = sites::known_at_once(bytes, frame)
        && let Some(address) = from_cursor(pool, bytes)
    {
        return zeroed(address, pool);
    }
    allocate_zeroed(count, size, frame)
}

#[inline(never)]
extern "C" fn allocate_zeroed(count: usize, size: usize, frame: Frame) -> *mut c_void {
    // The loader calls this for each thread's table of TLS modules, which may have any size.
    kernel::notice_threads();
    pooled(count.saturating_mul(size), frame).map_or_else(
        || unpooled_zeroed(count, size),
        |(address, pool)| zeroed(address, pool),
    )
}

#[inline(never)]
extern "C" fn zeroed(address: u64, pool: PoolId) -> *mut c_void {
    pool::get(pool).zero(address);
    address as *mut c_void
}

/// # Safety
/// `block` must be null or allocated.
pub unsafe extern "C" fn free(block: *mut c_void) {
    match pool::containing(block as u64) {
        Some(pool) => release(pool, block),
        // SAFETY: the caller's.
        None => unsafe { underneath::free(block) },
    }
}

/// # Safety
/// As for [`free`].
pub unsafe extern "C" fn free_sized(block: *mut c_void, size: usize) {
    match (pool::containing(block as u64), underneath::free_sized()) {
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
        pool::containing(block as u64),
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
    let Some(index) = pool.index_of(block as u64) else {
        bad_free()
    };
    if engine::THREADED.load(Relaxed) {
        release_later(pool.id, index);
    } else if !pool.free::<false>(index / GROUP, 1 << (index % GROUP)) {
        bad_free();
    }
}

/// With threads, frees are gathered until one falls in another group. That is also where a
/// thread's next objects come from, if it is its cursor's: neither takes an atomic instruction.
#[inline(never)]
extern "C" fn release_later(id: PoolId, index: u64) {
    let (pool, number, bit) = (pool::get(id), index / GROUP, 1 << (index % GROUP));
    if !POOLING.load(Relaxed) {
        return release_after_withdrawal(pool, number, bit);
    }
    let cursor = &thread::current().cursors[usize::from(id) % MAX_POOLS];
    let bits = if cursor.start.get() == pool.address(number * GROUP) {
        &cursor.free
    } else {
        if cursor.freed_group.get() != number as u32 {
            flush(pool, cursor);
            cursor.freed_group.set(number as u32);
        }
        &cursor.freed
    };
    if bits.replace(bits.get() | bit) & bit != 0 {
        bad_free();
    }
}

/// The thread may have no cursors of its own, and no way to get any.
#[cold]
fn release_after_withdrawal(pool: Handle, number: u64, bit: u64) {
    if !pool.free::<true>(number, bit) {
        bad_free();
    }
    leftovers::notice_free(pool);
    if pool::is_draining() && pool::is_sweep_due() && !SEALED.load(Relaxed) {
        engine::locked(Engine::drain);
    }
}

#[inline(always)]
fn flush(pool: Handle, cursor: &Cursor) {
    if cursor.freed.get() != 0
        && !pool.free::<true>(cursor.freed_group.get().into(), cursor.freed.take())
    {
        bad_free();
    }
}

#[cold]
extern "C" fn bad_free() -> ! {
    file::write_all(2, b"free(): invalid pointer or double free\n");
    // SAFETY: what glibc's allocator does too.
    unsafe { libc::abort() }
}

/// # Safety
/// See [`malloc`] and [`free`].
pub unsafe extern "C" fn realloc(block: *mut c_void, size: usize, frame: Frame) -> *mut c_void {
    if block.is_null() {
        // SAFETY: the caller's.
        return unsafe { malloc(size, frame) };
    }
    let Some(pool) = pool::containing(block as u64) else {
        // SAFETY: the caller's.
        return unsafe { underneath::realloc(block, size) };
    };
    if size == 0 {
        release(pool, block);
        return std::ptr::null_mut();
    }
    // Programs count on shrinking in place, as glibc does, though C does not promise it.
    if size <= pool.object_bytes() {
        return block;
    }
    // SAFETY: the caller's.
    let moved = unsafe { malloc(size, frame) };
    if !moved.is_null() {
        // SAFETY: the new block is larger, and ours to fill.
        let _ = unsafe { access::copy(moved as u64, block as u64, pool.object_bytes()) };
        release(pool, block);
    }
    moved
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
    // SAFETY: the caller's.
    pool::containing(block as u64).map_or_else(
        || unsafe { underneath::usable_size(block) },
        Handle::object_bytes,
    )
}

fn aligned(alignment: usize, size: usize, frame: Frame) -> Option<*mut c_void> {
    let supported =
        alignment.is_power_of_two() && (8..=LARGEST_POOLED_ALIGNMENT).contains(&alignment);
    let size = size
        .max(1)
        .checked_next_multiple_of(alignment)
        .filter(|_| supported)?;
    pooled(size, frame).map(|(address, _)| address as *mut c_void)
}

/// # Safety
/// See [`malloc`].
pub unsafe extern "C" fn memalign(alignment: usize, size: usize, frame: Frame) -> *mut c_void {
    aligned(alignment, size, frame).unwrap_or_else(|| underneath::memalign(alignment, size))
}

/// # Safety
/// See [`malloc`].
pub unsafe extern "C" fn aligned_alloc(alignment: usize, size: usize, frame: Frame) -> *mut c_void {
    aligned(alignment, size, frame).unwrap_or_else(|| underneath::aligned_alloc(alignment, size))
}

/// # Safety
/// See [`malloc`]. `result` must be writable.
pub unsafe extern "C" fn posix_memalign(
    result: *mut *mut c_void,
    alignment: usize,
    size: usize,
    frame: Frame,
) -> c_int {
    let mut block = aligned(alignment, size, frame).unwrap_or_default();
    let error = if block.is_null() {
        underneath::posix_memalign(&mut block, alignment, size)
    } else {
        0
    };
    // SAFETY: the caller's. It may well be a field of a compressed object.
    if error == 0 && unsafe { access::write(result as u64, &(block as u64).to_le_bytes()) }.is_err()
    {
        // SAFETY: this is the fault that the program has asked for.
        unsafe { result.write_volatile(block) };
    }
    error
}
