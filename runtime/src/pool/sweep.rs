//! Gives the memory of wholly free groups back to the kernel, so that any pool can have it.
//!
//! This waits until something else grows. Until then, keeping the pages costs no peak memory and
//! saves faulting them in again.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use super::{GROUP, Handle};
use crate::engine::Engine;
use crate::sys;

const WORTH_SWEEPING: i64 = 2 << 20;
/// Shorter runs are not worth a system call, or the breaking up of a huge page.
pub(super) const SHORTEST_RUN: u64 = 16 << 10;

/// The wide size of all emptied groups.
static EMPTIED: AtomicI64 = AtomicI64::new(0);

/// Counts may be lost in a race, which only moves the next sweep.
#[inline]
pub fn count_emptied(pool: Handle, groups: i64) {
    pool.pool
        .emptied
        .store(pool.pool.emptied.load(Relaxed) + groups, Relaxed);
    EMPTIED.store(
        (EMPTIED.load(Relaxed) + groups * GROUP as i64 * pool.stride() as i64).max(0),
        Relaxed,
    );
}

pub fn is_sweep_due() -> bool {
    EMPTIED.load(Relaxed) >= WORTH_SWEEPING
}

pub(super) fn forget_emptied() {
    EMPTIED.store(0, Relaxed);
}

impl Engine {
    pub fn sweep(&mut self) {
        forget_emptied();
        for pool in super::all().filter(|pool| pool.pool.emptied.swap(0, Relaxed) > 0) {
            sweep(pool);
        }
    }

    /// Sweeps every pool, whatever its count says, and tells whether any memory went back.
    pub fn trim(&mut self) -> bool {
        if super::is_draining() {
            return self.drain();
        }
        forget_emptied();
        super::all().for_each(|pool| pool.pool.emptied.store(0, Relaxed));
        super::all()
            .map(sweep)
            .fold(false, |any, swept| any | swept)
    }
}

fn sweep(pool: Handle) -> bool {
    // Off the stack, a wholly free group is out of every other thread's reach.
    let mut link = pool.change_top(|_| Some(0)).unwrap_or(0);
    let mut numbers = Vec::new();
    while let Some(number) = link.checked_sub(1) {
        numbers.push(number);
        link = pool.group(number.into()).below.load(Relaxed);
    }
    numbers.sort_unstable();
    let empty: Vec<u64> = numbers
        .iter()
        .map(|&number| number.into())
        .filter(|&number| pool.group(number).free.load(Relaxed) == !0)
        .collect();
    let place = |number: u64| {
        pool.generation()
            .map_or(pool.address(number * GROUP), |generation| {
                generation.record(number * GROUP)
            })
    };
    let mut swept = false;
    for run in empty.chunk_by(|a, b| a + 1 == *b) {
        let (start, end) = (
            sys::page_up(place(run[0])),
            sys::page_down(place(run[run.len() - 1] + 1)),
        );
        if end >= start + SHORTEST_RUN
            && run
                .iter()
                .filter(|&&number| !pool.group(number).swept.swap(true, Relaxed))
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
        pool.group(pair[0].into()).below.store(pair[1] + 1, Relaxed);
    }
    if let (Some(&first), Some(&last)) = (numbers.first(), numbers.last()) {
        pool.push(first.into(), last.into());
    }
    swept
}
