//! Gives the memory of wholly free groups back to the kernel, so that anything can have it.
//!
//! Only the lock's holder may.

use std::sync::atomic::Ordering::Relaxed;

use emitter::descriptors::GROUP;

use super::free::{EMPTIED, FreeList, GONE};
use crate::os::sys;
use crate::policy::memory::{SHORTEST_RUN, WORTH_MOVING};
use crate::store;

/// In place of a group's link, during a drain: it is off the stack and wholly free.
const EMPTY: u32 = GONE - 1;

pub fn is_due() -> bool {
    EMPTIED.load(Relaxed) >= WORTH_MOVING
}

/// Runs `work` on the pools that have emptied groups or that `is_forced` picks. Says whether it gave anything back.
fn on_emptied(is_forced: impl Fn(FreeList) -> bool, work: fn(FreeList) -> bool) -> bool {
    EMPTIED.store(0, Relaxed);
    let due = |list: &FreeList| (list.stack().emptied.swap(0, Relaxed) > 0) | is_forced(*list);
    store::all()
        .map(FreeList)
        .filter(due)
        .map(work)
        .filter(|&it| it)
        .count()
        > 0
}

/// Keeps the address space. With `all`, does not go by the counts.
pub fn sweep(all: bool) -> bool {
    on_emptied(|_| all, discard)
}

/// Gives up the address space too, for good. Every pool must be wide and closed.
pub fn drain() -> bool {
    on_emptied(|list| !list.stack().drained.swap(true, Relaxed), unmap)
}

pub(super) fn discard(list: FreeList) -> bool {
    // Off the stack, a wholly free group is out of every other thread's reach.
    let mut link = list.change_top(|_| Some(0)).unwrap_or(0);
    let mut numbers = Vec::new();
    while let Some(number) = link.checked_sub(1) {
        numbers.push(number);
        link = list.group(number.into()).below.load(Relaxed);
    }
    numbers.sort_unstable();
    let empty: Vec<u64> = numbers
        .iter()
        .map(|&number| number.into())
        .filter(|&number| list.group(number).free.load(Relaxed) == !0)
        .collect();
    let place = |number: u64| list.0.place_of(number * GROUP);
    let mut swept = false;
    for run in empty.chunk_by(|a, b| a + 1 == *b) {
        let (start, end) = (
            sys::page_up(place(run[0])),
            sys::page_down(place(run[run.len() - 1] + 1)),
        );
        if end >= start + SHORTEST_RUN
            && run
                .iter()
                .filter(|&&number| !list.group(number).swept.swap(true, Relaxed))
                .count()
                > 0
        {
            // SAFETY: only free objects are on these pages, and zeros are valid in every encoding.
            unsafe { sys::advise(start, end - start, libc::MADV_DONTNEED) };
            swept = true;
        }
    }
    // Back in order of address, so that new objects become neighbours again.
    for pair in numbers.windows(2) {
        list.group(pair[0].into()).below.store(pair[1] + 1, Relaxed);
    }
    if let (Some(&first), Some(&last)) = (numbers.first(), numbers.last()) {
        list.push(first.into(), last.into());
    }
    swept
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
        let start = sys::page_up(pool.address(run.start * GROUP).0);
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
