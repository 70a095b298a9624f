//! Decides which sites have their blocks in pools.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use emitter::PoolId;

use super::stand_ins;
use crate::alloc::blocks::carving::Carving;
use crate::alloc::blocks::excerpts::Usage;
use crate::alloc::blocks::grid::{self, Grid};
use crate::alloc::blocks::{self, Candidate, Request};
use crate::alloc::table::{self, Frame, kind};
use crate::alloc::underneath;
use crate::config::Mode;
use crate::engine::Engine;
use crate::os::pages::Pages;
use crate::os::phase::POOLING;
use crate::os::room;
use crate::policy::blocks::{MOST_LOOKS, MOST_POOLS, Sizes, are_telling, is_dense};
use crate::policy::sites::has_room;
use crate::store::{self, Handle};

/// Other allocators have promises of their own for large blocks: size classes, and resizing in place.
pub(in crate::engine) fn enable(engine: &Engine) {
    let is_wanted = match engine.config.mode {
        Mode::Pool => false,
        Mode::Static => engine.plan.has_blocks(),
        _ => true,
    };
    if is_wanted && underneath::is_glibc() {
        blocks::enable(
            Sizes::new(engine.config.threshold),
            engine.plan.has_blocks() && engine.policy.skips_threshold(),
        );
    }
}

pub(super) fn candidate(engine: &mut Engine, key: u64) -> &mut Candidate {
    (engine.sites.blocks.candidates.get_mut(&key)).expect("a key is a candidate's from the start")
}

/// Leaves a site's blocks to the allocator underneath.
pub(super) fn refuse(engine: &mut Engine, key: u64, reason: Reason) {
    let candidate = candidate(engine, key);
    (candidate.refusal, candidate.noted) = (Some(reason), Vec::new());
    table::insert(key, (kind::UNDERNEATH, 0), 0);
}

/// Sends a site's blocks to `pool`.
pub(super) fn accept(engine: &mut Engine, key: u64, pool: Handle) {
    let candidate = candidate(engine, key);
    (candidate.refusal, candidate.noted) = (None, Vec::new());
    let site = candidate.path.last().cloned();
    let origin = engine.sites.origins.entry(pool.id).or_default();
    origin
        .sites
        .extend(site.filter(|it| !origin.sites.contains(it)));
    origin
        .keys
        .extend(Some(key).filter(|it| !origin.keys.contains(it)));
    table::insert(key, (kind::BLOCKS, pool.id), 0);
    stand_ins::serve_modules_of(engine, pool);
}

/// Why a site can have no new pool, whatever its blocks hold.
pub(super) fn obstacle(engine: &mut Engine, key: u64) -> Option<Reason> {
    let (config, path) = (&engine.config, &engine.sites.blocks.candidates[&key].path);
    let is_excluded = path.iter().any(|site| config.exclude.contains(site));
    let is_full =
        engine.sites.blocks.carvings.len() >= MOST_POOLS || !has_room(engine.store.count());
    (is_excluded.then_some(Reason::Excluded))
        .or((config.mode == Mode::Static).then_some(Reason::NotPlanned))
        .or(is_full.then_some(Reason::OutOfSpace))
        .or_else(|| obstacle_in_process(engine))
        .or_else(|| (Pages::open_if_truthful().is_none()).then_some(Reason::Unreadable))
}

/// Under a limit, glibc's way of moving a block's pages and of unmapping a freed one may be what the program needs.
fn obstacle_in_process(engine: &Engine) -> Option<Reason> {
    (engine.policy.gave_up)
        .or(room::LOCKED.load(Relaxed).then_some(Reason::LockedMemory))
        .or_else(|| room::has_limit().then_some(Reason::OutOfSpace))
}

/// Judges a site by some of its `blocks`, which the allocator underneath has. Returns the pool that it gets.
pub(super) fn judge(
    engine: &mut Engine,
    key: u64,
    request: Request,
    blocks: &[Range<u64>],
) -> Option<Handle> {
    let usage = Usage::of(blocks);
    let hint = candidate(engine, key).hint.or(request.zeroed);
    let grid = obstacle(engine, key).map_or_else(|| grid::find(&usage.excerpts(), hint), Err);
    match grid {
        Ok(grid) if engine.watch() && POOLING.load(Relaxed) => {
            let pool = pool_for(engine, key, grid)?;
            if is_dense(usage.bytes, blocks.iter().map(|it| it.end - it.start).sum()) {
                engine.store.set_dense(pool, true);
            }
            accept(engine, key, pool);
            return Some(pool);
        }
        Ok(_) => {}
        Err(Reason::Unfilled) if candidate(engine, key).looks < MOST_LOOKS => {
            candidate(engine, key).looks += 1
        }
        Err(reason) => refuse(engine, key, reason),
    }
    None
}

/// The sizes of one site share a pool if they have one grid, as those of a bump allocator do that doubles its blocks.
fn pool_for(engine: &mut Engine, key: u64, grid: Grid) -> Option<Handle> {
    let (sites, policy) = (&engine.sites, &engine.policy);
    let site = sites.blocks.candidates[&key].path.last()?;
    let is_alike = |(&id, carving): (&PoolId, &Carving)| {
        let pool = store::get(id);
        (pool.has_cells()
            && (pool.stride(), carving.header_bytes) == (grid.cell_bytes, grid.header_bytes)
            && sites
                .origins
                .get(&id)
                .is_some_and(|it| it.sites.contains(site))
            && !policy.stays_wide_for_good(id))
        .then_some(pool)
    };
    sites.blocks.carvings.iter().find_map(is_alike).or_else(|| {
        let pool = store::get(engine.store.new_pool_of_blocks(Some(grid.cell_bytes))?);
        (engine.sites.blocks.carvings).insert(pool.id, Carving::new(pool, grid.header_bytes));
        Some(pool)
    })
}

/// The allocator underneath has served `request` with `block`, which stands for so much `growth` of its heap.
pub fn note(engine: &mut Engine, request: Request, frame: Frame, block: u64, growth: u64) {
    let Some((sizes, (key, _))) = blocks::sizes().zip(find(engine, request, frame)) else {
        return;
    };
    let candidate = candidate(engine, key);
    candidate.bytes += growth.max(request.bytes);
    if table::kind_of(key).is_some_and(|it| it != kind::NOTED) || request.is_large() {
        return;
    }
    let their_bytes = candidate.noted.iter().map(|it| it.end - it.start).sum();
    let is_due = candidate.bytes >= sizes.earned()
        && are_telling(candidate.noted.len(), their_bytes, candidate.looks);
    let earlier = is_due.then(|| std::mem::take(&mut candidate.noted));
    candidate.noted.push(block..block + request.bytes);
    earlier.inspect(|blocks| _ = judge(engine, key, request, blocks));
}

/// A site's key, and its pool if it has one by now.
pub(super) fn find(
    engine: &mut Engine,
    request: Request,
    frame: Frame,
) -> Option<(u64, Option<Handle>)> {
    POOLING.load(Relaxed).then_some(())?;
    let (key, planned) = engine.classifier().find_candidate(request, frame)?;
    let is_earned = blocks::sizes().is_some_and(|it| candidate(engine, key).bytes >= it.earned());
    let is_due =
        table::kind_of(key).is_none() && (blocks::are_planned() || request.is_large() || is_earned);
    if let Some(pool) = planned.map(store::get).filter(|_| is_due) {
        match obstacle_in_process(engine).or(engine.policy.obstacle(pool.id)) {
            Some(reason) => refuse(engine, key, reason),
            None if engine.watch() && POOLING.load(Relaxed) => {
                // What `malloc` gives has to be written before it is read, and mostly that is done in order.
                if request.zeroed.is_none() && pool.objects() == 0 {
                    engine.store.set_dense(pool, true);
                }
                accept(engine, key, pool);
            }
            None => {}
        }
    }
    let answer = table::lookup(request.class(), frame).map(|it| it.answer());
    Some((
        key,
        answer
            .filter(|it| it.0 == kind::BLOCKS)
            .map(|it| store::get(it.1)),
    ))
}
