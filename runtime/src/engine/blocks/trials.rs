//! Finds out what a large block holds, while the program fills it.
//!
//! A loop that fills an array need never call the runtime. So the block is closed, and a fault opens a part of it.
//! A few rounds of that are enough for a verdict.

use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use emitter::descriptors::GROUP;

use super::sites::{self, accept, candidate, refuse};
use super::{stand_ins, supply};
use crate::alloc::blocks::excerpts::Usage;
use crate::alloc::blocks::grid::{self, Grid};
use crate::alloc::blocks::{Request, Trial, sizes};
use crate::alloc::free::FreeList;
use crate::engine::Engine;
use crate::os::phase::POOLING;
use crate::os::sys;
use crate::policy::blocks::{FAULTS_IN_A_ROUND, MOST_FAULTS, MOST_TRIALS};
use crate::store::{self, Handle, Home};

/// A block in a pool of its own, unless the site has to do without.
pub(super) fn begin(engine: &mut Engine, key: u64, request: Request) -> Option<u64> {
    // Such as the buffer of `qsort`, which looks like the array that it sorts.
    let libc = (engine.jit.text.modules.at(stand_ins::in_libc())).map(|it| it.name().to_owned());
    let is_libcs = candidate(engine, key)
        .path
        .last()
        .is_some_and(|it| Some(&it.module) == libc.as_ref());
    let obstacle = sites::obstacle(engine, key).or(is_libcs.then_some(Reason::ShortLived));
    if let Some(reason) =
        obstacle.or((candidate(engine, key).trials >= MOST_TRIALS).then_some(Reason::Unfilled))
    {
        refuse_unless_pooled(engine, key, reason);
        return None;
    }
    (engine.watch() && POOLING.load(Relaxed) && engine.policy.gave_up.is_none()).then_some(())?;
    let pool = store::get(engine.store.new_pool_of_blocks(None)?);
    let candidate = candidate(engine, key);
    candidate.trials += 1;
    let site = candidate.path.last().cloned();
    engine
        .sites
        .origins
        .entry(pool.id)
        .or_default()
        .sites
        .extend(site);
    engine.policy.set_wide(pool.id, Some(Reason::Unfilled));
    let trial = Trial {
        key,
        request,
        faults: 0,
        visits: 0,
    };
    engine.sites.blocks.trials.insert(pool.id, trial);
    let block = supply::take(engine, pool, request, false)?;
    pool.count_vacant(i64::MAX);
    stand_ins::serve_modules_of(engine, pool);
    close(engine, pool);
    Some(block.start)
}

/// One block's failure does not take from a site the pool that its other blocks have.
fn refuse_unless_pooled(engine: &mut Engine, key: u64, reason: Reason) {
    if !(engine.sites.origins.values()).any(|it| it.keys.contains(&key)) {
        refuse(engine, key, reason);
    }
}

/// Starts a round, unless there have been enough.
pub(super) fn close(engine: &mut Engine, pool: Handle) {
    if (engine.sites.blocks.trials.get(&pool.id)).is_some_and(|it| it.faults < MOST_FAULTS) {
        engine
            .store
            .protect(pool, pool.first()..u64::MAX, libc::PROT_NONE);
    }
}

pub(super) fn open_all(engine: &mut Engine, pool: Handle) {
    engine.store.protect(pool, 0..u64::MAX, sys::READ_WRITE);
}

/// The program has touched `address`. Says whether that may have been closed.
pub fn open(engine: &mut Engine, pool: Handle, address: u64) -> bool {
    let trial = (engine.sites.blocks.trials.get_mut(&pool.id))
        .filter(|it| it.faults < MOST_FAULTS && Home(pool, None).chunk_at(address).is_some());
    let Some((trial, sizes)) = trial.zip(sizes()) else {
        return false;
    };
    trial.faults += 1;
    match trial.faults {
        faults if !faults.is_multiple_of(FAULTS_IN_A_ROUND) => {}
        faults if faults.is_power_of_two() => judge(engine, pool, None),
        _ => close(engine, pool),
    }
    if pool.is_on_trial() {
        let start = address - address.saturating_sub(pool.first()) % sizes.opened();
        (engine.store).protect(
            pool,
            sys::page_down(start)..start + sizes.opened(),
            sys::READ_WRITE,
        );
    }
    true
}

/// The runtime has been called for something else. It looks at each block less and less often.
pub fn visit(engine: &mut Engine) {
    let trials = engine.sites.blocks.trials.iter_mut();
    let is_due = |(&id, trial): (_, &mut Trial)| {
        trial.visits += 1;
        trial.visits.is_power_of_two().then_some(id)
    };
    for id in trials.filter_map(is_due).collect::<Vec<_>>() {
        judge(engine, store::get(id), None);
    }
}

/// The site with this key wants another block.
pub(super) fn judge_site(engine: &mut Engine, key: u64) {
    let trials = engine
        .sites
        .blocks
        .trials
        .iter()
        .filter(|it| it.1.key == key);
    for id in trials.map(|it| *it.0).collect::<Vec<_>>() {
        judge(engine, store::get(id), None);
    }
}

/// Gives the pool cells, or pins it. If it has shown too little, it is pinned for the reason `otherwise`, and
/// without one stays on trial.
pub fn judge(engine: &mut Engine, pool: Handle, otherwise: Option<Reason>) {
    let Some((&Trial { key, request, .. }, sizes)) =
        engine.sites.blocks.trials.get(&pool.id).zip(sizes())
    else {
        return;
    };
    open_all(engine, pool);
    let usage = Usage::of(supply::block_at(engine, pool, pool.first()).as_slice());
    pool.set_filled(usage.bytes / pool.stride() as u64);
    let verdict = match usage.bytes >= sizes.telling() {
        true => grid::find(
            &usage.excerpts(),
            candidate(engine, key).hint.or(request.zeroed),
        ),
        false => Err(Reason::Unfilled),
    };
    match verdict.map_err(|it| otherwise.filter(|_| it == Reason::Unfilled).unwrap_or(it)) {
        Ok(grid) => cut(engine, pool, key, grid, usage.has_few_gaps()),
        Err(Reason::Unfilled) if otherwise.is_none() => close(engine, pool),
        Err(reason) => {
            engine.pin(pool, reason);
            if reason != Reason::Unfilled {
                refuse_unless_pooled(engine, key, reason);
            }
        }
    }
}

fn cut(engine: &mut Engine, pool: Handle, key: u64, grid: Grid, is_dense: bool) {
    let bytes = (pool.limit() - 1) * pool.stride() as u64;
    let limit = (1 + bytes.div_ceil(grid.cell_bytes as u64)).next_multiple_of(GROUP);
    if FreeList(pool).extend_to(limit).is_err()
        || engine
            .store
            .cut_into_cells(pool, grid.cell_bytes, limit)
            .is_err()
    {
        return engine.retreat(Reason::OutOfSpace);
    }
    engine.sites.blocks.trials.remove(&pool.id);
    (engine.sites.blocks.carvings.entry(pool.id)).and_modify(|it| it.follow(grid));
    if is_dense {
        engine.store.set_dense(pool, true);
    }
    engine.policy.set_wide(pool.id, None);
    accept(engine, key, pool);
    supply::compress_soon(engine, pool);
}

/// The pool is about to be pinned.
pub fn end(engine: &mut Engine, pool: Handle) {
    engine.sites.blocks.trials.remove(&pool.id);
    open_all(engine, pool);
    // Nobody will look again, so all of it counts, as a block of glibc's does.
    pool.set_filled(pool.objects());
}
