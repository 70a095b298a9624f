//! Allocates, resizes and frees the blocks of pools.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use emitter::PoolId;

use super::{Engine, stand_ins, stress, trials};
use crate::alloc::blocks::carving::Carving;
use crate::alloc::blocks::excerpts::Usage;
use crate::alloc::blocks::grid::{self, Grid};
use crate::alloc::blocks::{self, Candidate, Request};
use crate::alloc::table::{self, Frame, kind};
use crate::alloc::underneath;
use crate::config::Mode;
use crate::os::phase::{DRAINING, POOLING};
use crate::os::{guarded, room, sys};
use crate::policy::blocks::{LOCKED_SECONDS, MOST_LOOKS, MOST_POOLS, Sizes, are_telling, is_dense};
use crate::policy::ledger::Cost;
use crate::policy::sites::has_room;
use crate::store::{self, BLOCKS_CAPACITY, Handle, cells, touched};

/// Other allocators have promises of their own for large blocks: size classes, and resizing in place.
pub(super) fn enable(engine: &Engine) {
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

fn carving(engine: &mut Engine, pool: Handle) -> &mut Carving {
    let header_bytes = engine
        .plan
        .blocks_of(pool.id)
        .map_or(0, |it| it.header_bytes);
    let carvings = &mut engine.sites.blocks.carvings;
    (carvings.entry(pool.id)).or_insert_with(|| Carving::new(pool, header_bytes))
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
}

/// Under a limit, glibc's way of moving a block's pages and of unmapping a freed one may be what the program needs.
fn obstacle_in_process(engine: &Engine) -> Option<Reason> {
    (engine.policy.gave_up)
        .or(room::LOCKED.load(Relaxed).then_some(Reason::LockedMemory))
        .or_else(|| room::has_limit().then_some(Reason::OutOfSpace))
}

/// Judges a site by some of its `blocks`, which the allocator underneath has. Returns the pool that it gets.
fn judge(engine: &mut Engine, key: u64, request: Request, blocks: &[Range<u64>]) -> Option<Handle> {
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
    let is_due =
        candidate.bytes >= sizes.earned() && are_telling(candidate.noted.len(), their_bytes);
    let earlier = is_due.then(|| std::mem::take(&mut candidate.noted));
    candidate.noted.push(block..block + request.bytes);
    earlier.inspect(|blocks| _ = judge(engine, key, request, blocks));
}

/// A site's key, and its pool if it has one by now.
fn find(engine: &mut Engine, request: Request, frame: Frame) -> Option<(u64, Option<Handle>)> {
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

/// Compresses the pool of a large block, whatever it holds so far. Nothing else need happen before the program has
/// filled all of it.
pub fn compress_soon(engine: &mut Engine, pool: Handle) {
    if pool.generation().is_none() && POOLING.load(Relaxed) {
        stress::hasten(engine);
        touched::survey(&engine.store, pool);
        let standing = engine.standing();
        engine.compress_if_admitted(pool, &standing);
    }
}

/// Says whether the cells up to `address` have been handed out.
fn reach(engine: &mut Engine, pool: Handle, address: u64) -> bool {
    let wanted = 1 + (address - pool.first()).div_ceil(pool.stride() as u64);
    let has_grown = wanted <= pool.limit() || engine.grow_to(pool, wanted);
    if has_grown {
        pool.hand_out_to(wanted);
    }
    has_grown
}

pub(super) fn take(
    engine: &mut Engine,
    pool: Handle,
    request: Request,
    will_grow: bool,
) -> Option<Range<u64>> {
    POOLING.load(Relaxed).then_some(())?;
    if pool.generation().is_none() && carving(engine, pool).is_churning() {
        engine.policy.set_wide(pool.id, Some(Reason::ShortLived));
    }
    if let Some(reason) = (engine.policy.obstacle(pool.id)).filter(|_| pool.generation().is_none())
    {
        let keys = engine.sites.origins.get(&pool.id).map(|it| it.keys.clone());
        keys.into_iter()
            .flatten()
            .for_each(|key| refuse(engine, key, reason));
        return None;
    }
    if carving(engine, pool).is_outsized(request.bytes) {
        engine.store.set_dense(pool, false);
    }
    let (block, stale) = carving(engine, pool).take(request.bytes, will_grow);
    if !reach(engine, pool, block.end) {
        carving(engine, pool).give_back(block.start);
        return None;
    }
    pool.count_vacant(-((stale / pool.stride() as u64) as i64));
    if (request.zeroed.is_some() || will_grow) && stale > 0 {
        // SAFETY: a block's cells are its own, with those that it has only a part of.
        unsafe {
            cells::clear(
                &engine.store,
                pool,
                pool.indices_of(block.start..block.start + stale),
            )
        };
    }
    Some(block)
}

/// The block that starts at `address`.
pub fn block_at(engine: &Engine, pool: Handle, address: u64) -> Option<Range<u64>> {
    engine.sites.blocks.carvings.get(&pool.id)?.block(address)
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

/// Gives the kernel the pool's free cells, if that is due or is wanted `at_once`. Says whether there were any.
fn purge(engine: &mut Engine, pool: Handle, at_once: bool) -> bool {
    let free = carving(engine, pool).take_purgeable(at_once);
    for indices in &free {
        // SAFETY: no block has them, and only the lock's holder hands any out.
        unsafe { engine.store.discard(pool, indices.clone()) };
    }
    if !free.is_empty() {
        let live = carving(engine, pool).live_bytes / pool.stride() as u64;
        pool.count_vacant(pool.filled().saturating_sub(live) as i64);
    }
    !free.is_empty()
}

pub(super) fn purge_all(engine: &mut Engine) -> bool {
    let pools: Vec<PoolId> = engine.sites.blocks.carvings.keys().copied().collect();
    (pools.into_iter()).fold(false, |any, id| any | purge(engine, store::get(id), true))
}

/// What all blocks may use.
pub fn live_bytes(engine: &mut Engine) -> u64 {
    engine
        .sites
        .blocks
        .carvings
        .values()
        .map(|it| it.live_bytes)
        .sum()
}

fn unpinned(address: u64) -> Option<Handle> {
    store::containing(address).filter(|pool| pool.has_blocks() && !pool.is_pinned())
}

/// Whether a stack at this address could be hidden.
#[inline]
pub fn endangers(stack: u64) -> bool {
    unpinned(stack).is_some()
}

/// The program has a stack at this address. Nothing can run there unless all of it stays wide.
pub fn pin_stack(engine: &mut Engine, stack: u64) {
    if let Some(pool) = unpinned(stack) {
        engine.pin(pool, Reason::Stack);
        engine.policy.set_wide(pool.id, Some(Reason::Stack));
    }
}

/// A thread must not block signals while it runs on such a stack. The handler of any fault has a stack of its
/// own, and pins the pool.
#[inline]
pub(super) fn protect_own_stack() {
    let here = 0u8;
    if endangers(sys::address_of(&here)) {
        // SAFETY: a pool of blocks is pinned unless the runtime watches, and then the fault is caught.
        unsafe { guarded::load(store::NOWHERE, 1) };
    }
}
