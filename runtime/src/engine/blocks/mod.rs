//! Allocates, resizes and frees the blocks of pools.

pub mod bulk;
pub mod huge_pages;
pub mod sites;
mod sorting;
pub mod stacks;
pub mod stand_ins;
pub mod supply;
pub(super) mod trials;

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use emitter::PoolId;

use self::sites::{candidate, find, judge};
use self::supply::{block_at, carving, compress_soon, purge, reach, take};
use super::Engine;
use crate::alloc::blocks::{self, Request};
use crate::alloc::table::{self, Frame, kind};
use crate::os::phase::{DRAINING, POOLING};
use crate::os::{room, sys};
use crate::policy::ledger::{Cost, LOCKED_SECONDS};
use crate::store::{self, BLOCKS_CAPACITY, Handle};

/// A block for a site that has `known` for its pool, or is not settled. `None` if it is for the allocator underneath.
pub fn allocate(
    engine: &mut Engine,
    request: Request,
    frame: Frame,
    known: Option<PoolId>,
) -> Option<u64> {
    if !request.is_large()
        && let Some(id) = known
    {
        return take(engine, store::get(id), request, false).map(|it| it.start);
    }
    let (key, _) = find(engine, request, frame)?;
    trials::judge_site(engine, key);
    let pool = find(engine, request, frame)?.1;
    if !request.is_large() && pool.is_none() && table::kind_of(key).is_none() {
        table::insert(key, (kind::NOTED, 0), 0);
    }
    // The kernel would refuse glibc, where it does not count what pools map.
    if request.is_large() && !(request.bytes < BLOCKS_CAPACITY / 2 && room::has(request.bytes)) {
        return None;
    }
    match pool.filter(|&it| !request.is_large() || carving(engine, it).suits(request)) {
        Some(pool) => {
            let block = take(engine, pool, request, false)?;
            if request.is_large() && engine.policy.has_planned_layout(pool.id) {
                compress_soon(engine, pool);
            }
            Some(block.start)
        }
        None if request.is_large() && candidate(engine, key).refusal.is_none() => {
            trials::begin(engine, key, request)
        }
        None => None,
    }
}

/// A block for `realloc` to copy `old` to, which the allocator underneath has, and which has become large.
pub fn adopt(engine: &mut Engine, request: Request, frame: Frame, old: Range<u64>) -> Option<u64> {
    let (key, pool) = find(engine, request, frame)?;
    (candidate(engine, key).refusal.is_none()
        && request.bytes < BLOCKS_CAPACITY / 4
        && room::has(request.bytes))
    .then_some(())?;
    let pool = match pool.filter(|&it| carving(engine, it).suits(request)) {
        Some(pool) => pool,
        None => judge(engine, key, request, &[old])?,
    };
    take(engine, pool, request, true).map(|it| it.start)
}

/// What has come of resizing a block.
pub enum Resized {
    InPlace,
    /// It is to be moved to this new one, which is all zeros.
    Into(u64),
    /// It is for the allocator underneath now.
    Elsewhere,
}

pub fn resize(engine: &mut Engine, pool: Handle, block: Range<u64>, bytes: u64) -> Resized {
    if pool.is_on_trial() {
        trials::judge(engine, pool, None);
    }
    let before = block.end - block.start;
    if bytes > before
        && !(POOLING.load(Relaxed) && bytes < BLOCKS_CAPACITY / 2 && room::has(bytes - before))
    {
        return Resized::Elsewhere;
    }
    let usable = carving(engine, pool).usable_for(block.start, bytes);
    charge(engine, pool);
    if !carving(engine, pool).resize(block.start, usable) {
        // glibc reuses the holes that small blocks leave as they grow.
        if !Request::plain(bytes as usize).is_large() {
            return Resized::Elsewhere;
        }
        let moved = take(engine, pool, Request::plain(bytes as usize), true);
        return moved.map_or(Resized::Elsewhere, |it| Resized::Into(it.start));
    }
    if !reach(engine, pool, block.start + usable) {
        carving(engine, pool).resize(block.start, before);
        return Resized::Elsewhere;
    }
    if pool.is_on_trial() {
        trials::close(engine, pool);
    }
    purge(engine, pool, false);
    Resized::InPlace
}

/// For work that glibc would have done without a lock.
fn charge(engine: &mut Engine, pool: Handle) {
    if pool.generation().is_some() {
        (engine.policy.ledger).spend_running(Cost::SlowAccesses, LOCKED_SECONDS, &[pool.id]);
        engine.review_costs();
    }
}

/// Says whether `address` was a block's.
pub fn release(engine: &mut Engine, pool: Handle, address: u64) -> bool {
    let Some(block) = block_at(engine, pool, address) else {
        return false;
    };
    if pool.is_on_trial() {
        trials::judge(engine, pool, Some(Reason::Unfilled));
    }
    if blocks::sizes().is_some_and(|it| block.end - block.start >= it.large)
        && pool.generation().is_some()
    {
        engine.observe(false);
    }
    carving(engine, pool).give_back(address);
    charge(engine, pool);
    let (start, end) = (sys::page_up(block.start), sys::page_down(block.end));
    if !DRAINING.load(Relaxed) {
        let is_done_with = pool.is_pinned() && carving(engine, pool).is_empty();
        purge(engine, pool, is_done_with);
    } else if start < end {
        // SAFETY: the pool is wide for good, and hands out nothing again.
        unsafe { sys::unmap(start, end - start) };
    }
    true
}
