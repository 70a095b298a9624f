//! Gives the memory of wholly free groups back to the kernel, so that anything can have it.
//!
//! Only the lock's holder may.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use emitter::descriptors::GROUP;

use super::free::{EMPTIED, FreeList, GONE, IS_OVERDUE, KEPT, REUSED, SWEEPING};
use crate::os::phase::THREADED;
use crate::os::sys;
use crate::policy::memory::{SHORTEST_RUN, WORTH_MOVING};
use crate::store::{self, Store};

/// In place of a group's link, during a drain: it is off the stack and wholly free.
const EMPTY: u32 = GONE - 1;
/// Looking at a group counts for giving back this many bytes, so that a sweep ends in time in any case.
const LOOK_BYTES: u64 = 32;
/// The most groups of a pool that are put in order at a time.
const MAX_SORTED: usize = 8 << 10;

/// Whether there is enough to give back before something else grows.
pub fn is_due() -> bool {
    EMPTIED.load(Relaxed) >= WORTH_MOVING
}

/// Whether there is enough to give back in any case.
#[inline(always)]
pub fn is_overdue() -> bool {
    IS_OVERDUE.load(Relaxed)
}

pub fn keep(bytes: u64) {
    KEPT.store(bytes as i64, Relaxed);
    IS_OVERDUE.store(EMPTIED.load(Relaxed) > bytes as i64, Relaxed);
}

pub fn take_reused_bytes() -> u64 {
    REUSED.swap(0, Relaxed)
}

fn lists() -> impl Iterator<Item = FreeList> {
    store::all().map(FreeList)
}

/// Gives back about this many `bytes`, and keeps their address space. Says whether there were any. The next
/// call goes on where this one has stopped. For `u64::MAX` it does not go by the pools' counts.
pub fn sweep(store: &mut Store, bytes: u64) -> bool {
    let (mut left, mut has_swept) = (bytes, false);
    for list in lists() {
        let stack = list.stack();
        let is_new = stack.swept_to.load(Relaxed) == 0 && stack.emptied.swap(0, Relaxed) > 0;
        if is_new || bytes == u64::MAX {
            stack.swept_to.store(1, Relaxed);
        }
        if stack.swept_to.load(Relaxed) > 0 {
            has_swept |= discard(store, list, &mut left);
        }
        if left == 0 {
            return has_swept;
        }
    }
    EMPTIED.store(0, Relaxed);
    IS_OVERDUE.store(false, Relaxed);
    has_swept
}

/// Gives up the address space too, for good. Every pool must be wide and closed.
pub fn drain() -> bool {
    EMPTIED.store(0, Relaxed);
    let is_due = |list: &FreeList| {
        (list.stack().emptied.swap(0, Relaxed) > 0) | !list.stack().drained.swap(true, Relaxed)
    };
    lists().filter(is_due).filter(|&it| unmap(it)).count() > 0
}

pub(super) fn discard(store: &mut Store, list: FreeList, left: &mut u64) -> bool {
    let (pool, swept_to) = (list.0, &list.stack().swept_to);
    let (mut number, end, mut has_swept) = (
        swept_to.load(Relaxed).saturating_sub(1),
        pool.groups_used(),
        false,
    );
    let group_bytes = pool.bytes_of(GROUP).max(1);
    SWEEPING.store(1, SeqCst);
    while number < end && *left > 0 {
        let (first, mut fresh) = (number, 0);
        while number < end && list.group(number).free.load(SeqCst) == !0 && fresh <= *left {
            fresh += u64::from(!list.group(number).swept.load(Relaxed)) * group_bytes;
            number += 1;
        }
        if fresh > 0 && (number - first) * group_bytes >= SHORTEST_RUN + sys::PAGE {
            let is_fresh = |it: &u64| !list.group(*it).swept.load(Relaxed);
            let start = (first..number).find(is_fresh).unwrap_or(first);
            let last = (first..number).rfind(is_fresh).unwrap_or(start);
            (start..=last).for_each(|it| list.group(it).swept.store(true, Relaxed));
            // With the pages that those share with groups that were swept before.
            let margin = SHORTEST_RUN.div_ceil(group_bytes);
            let groups = start.saturating_sub(margin).max(first)..number.min(last + 1 + margin);
            // SAFETY: a thread that takes one of these groups waits for the sweep's end.
            unsafe { store.discard(pool, groups.start * GROUP..groups.end * GROUP) };
            (*left, has_swept) = (left.saturating_sub(fresh), true);
        }
        number += u64::from(number == first);
        *left = left.saturating_sub(LOOK_BYTES * (number - first));
    }
    swept_to.store(if number < end { number + 1 } else { 0 }, Relaxed);
    SWEEPING.store(0, SeqCst);
    if THREADED.load(Relaxed) {
        sys::wake_all(sys::address_of(&SWEEPING));
    }
    has_swept
}

/// Puts the groups that have lately got free objects in order of address, so that new objects become neighbours
/// again. Only for the malloc family, since a signal's handler may have interrupted a change to a stack.
pub fn sort_all() {
    lists()
        .filter(|it| it.stack().emptied.load(Relaxed) > 0)
        .for_each(sort);
}

pub(super) fn sort(list: FreeList) {
    let below = |link: u32| Some(list.group(link.checked_sub(1)?.into()).below.load(Relaxed));
    let mut links: Vec<u32> = (0..MAX_SORTED)
        .map_while(|_| list.change_top(below))
        .collect();
    links.sort_unstable();
    for pair in links.windows(2) {
        list.group((pair[0] - 1).into())
            .below
            .store(pair[1], Relaxed);
    }
    if let (Some(&first), Some(&last)) = (links.first(), links.last()) {
        list.push((first - 1).into(), (last - 1).into());
    }
}

/// Allocates nothing, since there may be nothing left.
pub(super) fn unmap(list: FreeList) -> bool {
    let (pool, mark) = (list.0, |number: u64| &list.group(number).below);
    let mut link = list.change_top(|_| Some(0)).unwrap_or(0);
    while let Some(number) = link.checked_sub(1).map(u64::from) {
        link = mark(number).load(Relaxed);
        if list.group(number).free.load(Relaxed) == !0 {
            mark(number).store(EMPTY, Relaxed);
        } else {
            list.push(number, number);
        }
    }
    let (mut first, mut drained) = (0, false);
    while first < pool.groups_used() {
        let is_unused = |&number: &u64| mark(number).load(Relaxed) >= EMPTY;
        let run = first..first + (first..pool.groups_used()).take_while(is_unused).count() as u64;
        let start = sys::page_up(pool.address((run.start * GROUP).max(1)).0);
        let end = sys::page_down(pool.address(run.end * GROUP).0);
        let (is_long, mut is_fresh) = (end >= start + SHORTEST_RUN, false);
        for number in run
            .clone()
            .filter(|&number| mark(number).load(Relaxed) == EMPTY)
        {
            is_fresh = true;
            if is_long {
                mark(number).store(GONE, Relaxed);
            } else {
                list.push(number, number);
            }
        }
        if is_long && is_fresh {
            // SAFETY: only free objects are on these pages, and none of them is handed out again.
            unsafe { sys::unmap(start, end - start) };
            drained = true;
        }
        first = run.end + 1;
    }
    drained
}
