//! Gives pools' address space back for good, once the runtime has retreated.
//!
//! Nothing here allocates, since there may be nothing left to allocate.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::sweep::{self, SHORTEST_RUN};
use super::{CLOSED, GROUP, Handle};
use crate::engine::Engine;
use crate::sys;

/// In place of a group's link: it is off the stack and wholly free, or it is unmapped as well.
const EMPTY: u32 = u32::MAX - 1;
pub(super) const GONE: u32 = u32::MAX;

static DRAINING: AtomicBool = AtomicBool::new(false);

pub fn is_draining() -> bool {
    DRAINING.load(Relaxed)
}

impl Engine {
    /// Takes from every pool the groups that it has never handed out.
    pub fn close_pools(&mut self) {
        DRAINING.store(true, Relaxed);
        for pool in super::all() {
            let used = pool.pool.used.fetch_or(CLOSED, SeqCst) & !CLOSED;
            pool.pool.committed.store(used, SeqCst);
            if pool.generation().is_none() {
                self.state(pool.id)
                    .view
                    .drop_above(pool.address(pool.limit()));
            }
        }
    }

    /// Unmaps the runs of wholly free groups, and says whether there were any. Every pool is wide.
    pub fn drain(&mut self) -> bool {
        sweep::forget_emptied();
        super::all()
            .map(drain)
            .fold(false, |any, drained| any | drained)
    }
}

fn drain(pool: Handle) -> bool {
    let is_new = !pool.pool.drained.swap(true, Relaxed);
    if pool.pool.emptied.swap(0, Relaxed) <= 0 && !is_new {
        return false;
    }
    // Off the stack, a wholly free group is out of every other thread's reach.
    let mut link = pool.change_top(|_| Some(0)).unwrap_or(0);
    while let Some(number) = link.checked_sub(1).map(u64::from) {
        let group = pool.group(number);
        link = group.below.load(Relaxed);
        if group.free.load(Relaxed) == !0 {
            group.below.store(EMPTY, Relaxed);
        } else {
            pool.push(number, number);
        }
    }
    let mark = |number: u64| &pool.group(number).below;
    let (mut first, mut drained) = (0, false);
    while first < pool.groups_used() {
        let is_unused = |&number: &u64| mark(number).load(Relaxed) >= EMPTY;
        let run = first..first + (first..pool.groups_used()).take_while(is_unused).count() as u64;
        let start = sys::page_up(pool.address(run.start * GROUP));
        let end = sys::page_down(pool.address(run.end * GROUP));
        let (is_long, mut is_fresh) = (end >= start + SHORTEST_RUN, false);
        for number in run
            .clone()
            .filter(|&number| mark(number).load(Relaxed) == EMPTY)
        {
            is_fresh = true;
            if is_long {
                mark(number).store(GONE, Relaxed);
            } else {
                pool.push(number, number);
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
