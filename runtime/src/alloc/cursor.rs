//! Each thread's own way into a pool's free objects, which needs no atomic instruction.

use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::stride_of;
use emitter::PoolId;
use emitter::descriptors::{Cursor, GROUP, MAX_POOLS};

use super::free::FreeList;
use crate::host::thread::{self, Thread};
use crate::os::file;
use crate::store::{Handle, Wide};

#[inline(always)]
fn of(thread: &Thread, pool: PoolId) -> &Cursor {
    &thread.cursors[usize::from(pool) % MAX_POOLS]
}

#[inline(always)]
pub fn take(pool: PoolId, size: usize) -> Option<Wide> {
    let cursor = of(thread::existing()?, pool);
    let free = Some(cursor.free.get()).filter(|&free| free != 0)?;
    cursor.free.set(free & (free - 1));
    Some(Wide(
        cursor.start.get() + u64::from(free.trailing_zeros()) * stride_of(size) as u64,
    ))
}

/// Says whether the cursor has an object now. One from a thread that has ended may have had some left.
#[inline]
pub fn refill(thread: &Thread, pool: Handle) -> bool {
    let cursor = of(thread, pool.id);
    flush(thread, pool);
    if cursor.free.get() == 0
        && let Some((number, free)) = FreeList(pool).take_group()
    {
        cursor.start.set(pool.address(number * GROUP).0);
        cursor.first.set((number * GROUP) as u32);
        cursor.free.set(free);
    }
    cursor.free.get() != 0
}

/// With threads, frees are gathered until one falls in another group. That is also where a
/// thread's next objects come from, if it is its cursor's.
#[inline(always)]
pub fn release(thread: &Thread, pool: Handle, index: u64) {
    let (cursor, number, bit) = (of(thread, pool.id), index / GROUP, 1 << (index % GROUP));
    let bits = if cursor.start.get() == pool.address(number * GROUP).0 {
        &cursor.free
    } else {
        if cursor.freed_group.get() != number as u32 {
            flush(thread, pool);
            cursor.freed_group.set(number as u32);
        }
        &cursor.freed
    };
    if bits.replace(bits.get() | bit) & bit != 0 {
        bad_free();
    }
}

#[inline(always)]
pub fn flush(thread: &Thread, pool: Handle) {
    let cursor = of(thread, pool.id);
    if cursor.freed.get() != 0
        && !FreeList(pool).free::<true>(cursor.freed_group.get().into(), cursor.freed.take())
    {
        bad_free();
    }
}

#[cold]
pub extern "C" fn bad_free() -> ! {
    _ = file::write_all(2, b"free(): invalid pointer or double free\n");
    // SAFETY: what glibc's allocator does too.
    unsafe { libc::abort() }
}

pub fn has_object(pool: PoolId) -> bool {
    (thread::existing().map(|it| of(it, pool)))
        .is_some_and(|it| it.free.get() | it.freed.get() != 0)
}

/// How many of `pool`'s free objects threads have in their cursors. Other threads' are estimates.
pub fn objects_in_all(pool: PoolId) -> u64 {
    let words = thread::all()
        .map(|it| of(it, pool))
        .flat_map(|it| [it.free.as_ptr(), it.freed.as_ptr()]);
    // SAFETY: an aligned word, which its owner writes whole.
    words
        .map(|word| u64::from(unsafe { word.read_volatile() }.count_ones()))
        .sum()
}

/// The objects of a group that this thread has taken but not handed out.
fn unclaimed(pool: Handle, number: u64) -> u64 {
    let cursor = thread::existing().map(|thread| of(thread, pool.id));
    cursor
        .filter(|it| it.start.get() == pool.address(number * GROUP).0)
        .map_or(0, |it| it.free.get())
}

/// The objects of a group that hold values. Freed ones do: programs read them, and get away with it.
pub fn live(pool: Handle, number: u64) -> u64 {
    match pool.generation() {
        _ if FreeList(pool).group(number).swept.load(Relaxed) => 0,
        Some(_) => !0,
        None => !unclaimed(pool, number),
    }
}

/// Free objects are reused before new ones are, so the peak is what has ever been used.
pub fn peak_objects(pool: Handle) -> u64 {
    let never_used = pool
        .groups_used()
        .checked_sub(1)
        .map_or(0, |last| unclaimed(pool, last).leading_ones());
    pool.objects().saturating_sub(1 + u64::from(never_used))
}
