//! Hands out a pool's cells as blocks, and gives free ones to the kernel.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use emitter::PoolId;

use super::sites::refuse;
use crate::alloc::blocks::Request;
use crate::alloc::blocks::carving::Carving;
use crate::engine::Engine;
use crate::os::phase::POOLING;
use crate::store::{self, Handle, cells, touched};

pub(super) fn carving(engine: &mut Engine, pool: Handle) -> &mut Carving {
    let header_bytes = engine
        .plan
        .blocks_of(pool.id)
        .map_or(0, |it| it.header_bytes);
    let carvings = &mut engine.sites.blocks.carvings;
    (carvings.entry(pool.id)).or_insert_with(|| Carving::new(pool, header_bytes))
}

/// Says whether the cells up to `address` have been handed out.
pub(super) fn reach(engine: &mut Engine, pool: Handle, address: u64) -> bool {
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

/// Compresses the pool of a large block, whatever it holds so far. Nothing else need happen before the program has
/// filled all of it.
pub fn compress_soon(engine: &mut Engine, pool: Handle) {
    if pool.generation().is_none() && POOLING.load(Relaxed) {
        touched::survey(&engine.store, pool);
        let standing = engine.standing();
        engine.compress_if_admitted(pool, &standing);
    }
}

/// Gives the kernel the pool's free cells, if that is due or is wanted `at_once`. Says whether there were any.
pub(super) fn purge(engine: &mut Engine, pool: Handle, at_once: bool) -> bool {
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

pub(in crate::engine) fn purge_all(engine: &mut Engine) -> bool {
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
