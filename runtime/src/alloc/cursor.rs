//! Each thread's own way into a pool's free objects, which needs no atomic instruction.
//!
//! With threads, a freed object stays with its thread for a while. It becomes the thread's *spare* if
//! that is not one of its pool already. Else it goes to the cursor if that is empty or has its group,
//! and else to the *stash*, where each group has one possible place. A cursor's `freed` has a bit for
//! each place that holds its pool's objects. A group is never in both, so a double free is always seen.

use std::cell::Cell;
use std::hint::select_unpredictable;
use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::stride_of;
use emitter::PoolId;
use emitter::descriptors::{ARENA_START, Cursor, GROUP, MAX_POOLS, SLOT_BITS};

use super::free::FreeList;
use crate::host::thread::{self, Stashed, Thread};
use crate::os::file;
use crate::os::phase::THREADED;
use crate::policy::memory::{STASH_PLACES, STASHED_BYTES, groups_together, ration};
use crate::store::{self, Handle, Wide};

#[inline(always)]
fn of(thread: &Thread, pool: PoolId) -> &Cursor {
    &thread.cursors[usize::from(pool) % MAX_POOLS]
}

#[inline(always)]
pub fn take(pool: PoolId, size: usize) -> Option<Wide> {
    let thread = thread::existing()?;
    // First, or freed objects would pile up and pass to other threads, which then share their cache lines.
    // The pool decides only a branch here, so the address does not wait for the site's lookup.
    if has_spare(thread, pool) {
        return Some(Wide(thread.spare.take()));
    }
    let cursor = of(thread, pool);
    let free = Some(cursor.free.get()).filter(|&free| free != 0)?;
    cursor.free.set(free & (free - 1));
    Some(Wide(
        cursor.start.get() + u64::from(free.trailing_zeros()) * stride_of(size) as u64,
    ))
}

#[inline(always)]
fn has_spare(thread: &Thread, pool: PoolId) -> bool {
    thread.spare.get() >> SLOT_BITS == (ARENA_START >> SLOT_BITS) + u64::from(pool)
}

/// Moves what was the spare to where other freed objects are.
#[inline(never)]
extern "C" fn put_away(thread: &Thread, spare: u64) {
    if let Some(pool) = store::containing(spare)
        && let Some(index) = pool.index_of(spare)
    {
        keep(thread, pool, index);
    }
}

#[inline(always)]
fn point(cursor: &Cursor, pool: Handle, number: u64, free: u64) {
    cursor.start.set(pool.address(number * GROUP).0);
    cursor.first.set((number * GROUP) as u32);
    cursor.free.set(free);
}

/// For the only thread, whose cursor is empty: an object of a group that has been used before.
#[inline(always)]
pub fn take_alone(id: PoolId) -> Option<Wide> {
    let (cursor, pool) = (of(thread::existing()?, id), store::get(id));
    let (number, free) = FreeList(pool).take_used_group(false)?;
    let object = pool.address(number * GROUP + u64::from(free.trailing_zeros()));
    if let rest @ 1.. = free & (free - 1) {
        point(cursor, pool, number, rest);
    }
    Some(object)
}

/// Says whether [`take`] has an object now. A thread that has ended may have left some.
#[inline]
pub fn refill(thread: &Thread, pool: Handle) -> bool {
    let cursor = of(thread, pool.id);
    if cursor.free.get() != 0 || has_spare(thread, pool.id) {
        return true;
    }
    let taken = match cursor.freed.get() {
        0 if thread.rations.get() != 0 => take_ration(thread, pool),
        0 if THREADED.load(Relaxed) => {
            (FreeList(pool).take_used_group(true)).or_else(|| take_pages(thread, pool))
        }
        0 => FreeList(pool).take_group(),
        places => Some(unstash(thread, places.trailing_zeros() as usize)),
    };
    taken
        .inspect(|&(number, free)| point(cursor, pool, number, free))
        .is_some()
}

/// Takes new groups up to the end of a page, and stashes all but the first. A processor prefetches within a
/// page, and would keep taking its lines from another thread that had objects there.
#[cold]
fn take_pages(thread: &Thread, pool: Handle) -> Option<(u64, u64)> {
    let groups = pool.take_new_groups(groups_together(pool.stride(), pool.groups_used()))?;
    for number in groups.start + 1..groups.end {
        claim(thread, pool.id, number).bits.set(!0);
    }
    // Index 0 is null.
    Some((groups.start, !u64::from(groups.start == 0)))
}

/// Takes a part of a group, and leaves the rest to other threads.
#[cold]
fn take_ration(thread: &Thread, pool: Handle) -> Option<(u64, u64)> {
    let (number, free) = FreeList(pool).take_group()?;
    // The count wraps round to zero, which ends the rationing.
    let objects = ration(thread.rations.replace(thread.rations.get().wrapping_add(1)));
    let rest = (0..objects).fold(free, |rest, _| rest & rest.wrapping_sub(1));
    if rest != 0 {
        give_back(pool, number, rest);
    }
    Some((number, free ^ rest))
}

/// For a program that may have threads.
#[inline(always)]
pub fn release(thread: &Thread, pool: Handle, object: Wide, index: u64) {
    let (cursor, number) = (of(thread, pool.id), index / GROUP);
    let stashed = &thread.stash[place_of(pool.id, number)];
    let is_stashed = (stashed.pool.get() == pool.id) & (u64::from(stashed.group.get()) == number);
    let free = FreeList(pool).group(number).free.load(Relaxed)
        | select_unpredictable(
            u64::from(cursor.first.get()) == number * GROUP,
            cursor.free.get(),
            0,
        )
        | select_unpredictable(is_stashed, stashed.bits.get(), 0);
    if free >> (index % GROUP) & 1 != 0 {
        bad_free();
    }
    if thread.spare.get() != 0 {
        return release_beside_spare(thread, pool.id, object, index);
    }
    thread.spare.set(object.0);
}

#[inline(never)]
extern "C" fn release_beside_spare(thread: &Thread, id: PoolId, object: Wide, index: u64) {
    if thread.spare.get() == object.0 {
        bad_free();
    } else if has_spare(thread, id) {
        keep(thread, store::get(id), index);
    } else {
        put_away(thread, thread.spare.replace(object.0));
    }
}

/// Pools that grow together would meet in every place, but for the term with `id`.
#[inline(always)]
fn place_of(id: PoolId, number: u64) -> usize {
    (number as usize + 9 * usize::from(id)) % STASH_PLACES
}

#[inline(always)]
fn keep(thread: &Thread, pool: Handle, index: u64) {
    let (cursor, number, bit) = (of(thread, pool.id), index / GROUP, 1 << (index % GROUP));
    let free = cursor.free.get();
    if free | cursor.freed.get() == 0 {
        point(cursor, pool, number, bit);
    } else if free == 0 || u64::from(cursor.first.get()) != number * GROUP {
        stash(thread, pool.id, index);
    } else if cursor.free.replace(free | bit) & bit != 0 {
        bad_free();
    }
}

#[inline(never)]
extern "C" fn stash(thread: &Thread, id: PoolId, index: u64) {
    let (cursor, number, bit) = (of(thread, id), index / GROUP, 1 << (index % GROUP));
    let place = place_of(id, number);
    let (stashed, pool) = (&thread.stash[place], store::get(id));
    if stashed.bits.get() == 0 || (stashed.pool.get(), stashed.group.get()) != (id, number as u32) {
        if cursor.free.get() == 0 {
            return point(cursor, pool, number, bit);
        }
        claim(thread, id, number);
    }
    if stashed.bits.replace(stashed.bits.get() | bit) & bit != 0 {
        bad_free();
    }
    stashed
        .bytes
        .set(stashed.bytes.get() + pool.stride() as u16);
    if stashed.bytes.get() > STASHED_BYTES {
        evict(thread, place);
    }
}

/// Empties the group's place, and makes it the group's. It must get an object at once.
#[inline(always)]
fn claim(thread: &Thread, id: PoolId, number: u64) -> &Stashed {
    let place = place_of(id, number);
    let (stashed, places) = (&thread.stash[place], &of(thread, id).freed);
    if stashed.bits.get() != 0 {
        evict(thread, place);
    }
    stashed.pool.set(id);
    stashed.group.set(number as u32);
    stashed.bytes.set(0);
    places.set(places.get() | 1 << place);
    stashed
}

/// Empties a place that is in use, and returns its group's number and objects.
#[inline(always)]
fn unstash(thread: &Thread, place: usize) -> (u64, u64) {
    let stashed = &thread.stash[place % STASH_PLACES];
    let places = &of(thread, stashed.pool.get()).freed;
    places.set(places.get() & !(1 << place));
    (stashed.group.get().into(), stashed.bits.take())
}

#[inline(never)]
fn evict(thread: &Thread, place: usize) {
    let (number, bits) = unstash(thread, place);
    give_back(store::get(thread.stash[place].pool.get()), number, bits);
}

#[inline(always)]
fn give_back(pool: Handle, number: u64, bits: u64) {
    if !FreeList(pool).free::<true>(number, bits) {
        bad_free();
    }
}

/// Tells the pools of the spare and of all that is in the stash.
pub fn flush(thread: &Thread) {
    let spare = thread.spare.take();
    if let Some(pool) = store::containing(spare)
        && let Some(index) = pool.index_of(spare)
    {
        give_back(pool, index / GROUP, 1 << (index % GROUP));
    }
    (0..STASH_PLACES)
        .filter(|&place| thread.stash[place].bits.get() != 0)
        .for_each(|place| evict(thread, place));
}

#[cold]
pub extern "C" fn bad_free() -> ! {
    _ = file::write_all(2, b"free(): invalid pointer or double free\n");
    // SAFETY: what glibc's allocator does too.
    unsafe { libc::abort() }
}

pub fn has_object(pool: PoolId) -> bool {
    thread::existing().is_some_and(|thread| {
        let cursor = of(thread, pool);
        cursor.free.get() | cursor.freed.get() != 0 || has_spare(thread, pool)
    })
}

/// How many of `pool`'s free objects threads have to themselves. Other threads' are estimates.
pub fn objects_in_all(pool: PoolId) -> u64 {
    // SAFETY: an aligned word, which its owner writes whole.
    let read = |word: &Cell<u64>| unsafe { word.as_ptr().read_volatile() };
    let held = |thread: &Thread| {
        let cursor = of(thread, pool);
        let places = read(&cursor.freed);
        let stashed = (0..STASH_PLACES).filter(|place| places >> place & 1 != 0);
        let words = stashed.map(|place| &thread.stash[place].bits);
        (words.chain([&cursor.free]))
            .map(|word| u64::from(read(word).count_ones()))
            .sum::<u64>()
            + u64::from(store::containing(read(&thread.spare)).is_some_and(|it| it.id == pool))
    };
    thread::all().map(held).sum()
}

/// The objects of a group that this thread has taken but not handed out.
fn unclaimed(pool: Handle, number: u64) -> u64 {
    let cursor = thread::existing().map(|thread| of(thread, pool.id));
    cursor
        .filter(|it| it.start.get() == pool.address(number * GROUP).0)
        .map_or(0, |it| it.free.get())
}

/// The objects of a group that hold values. Freed ones do: programs read them, and get away with it.
pub fn live(pool: Handle, number: u64, is_wide: bool) -> u64 {
    if number >= pool.groups_used() || FreeList(pool).group(number).swept.load(Relaxed) {
        0
    } else if is_wide {
        !unclaimed(pool, number)
    } else {
        !0
    }
}

/// Free objects are reused before new ones are, so the peak is what has ever been used.
pub fn peak_objects(pool: Handle) -> u64 {
    if pool.has_blocks() {
        return pool.most_filled();
    }
    let never_used = pool
        .groups_used()
        .checked_sub(1)
        .map_or(0, |last| unclaimed(pool, last).leading_ones());
    pool.objects().saturating_sub(1 + u64::from(never_used))
}
