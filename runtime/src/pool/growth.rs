//! Creating pools, and giving them more memory.

use std::sync::atomic::Ordering::{Relaxed, Release};

use analysis::layout::{WINDOW_BITS, stride_of};
use analysis::reason::Reason;
use emitter::PoolId;
use emitter::descriptors::{self, ARENA_START, MAX_POOLS, SLOT_BITS, WINDOW_ENTRIES};

use super::switch::LIVE_SHARE;
use super::view::HUGE_FROM;
use super::{GROUP, Handle, PoolState, View, Word, table};
use crate::engine::{Engine, POOLING};
use crate::sys::{self, HUGE_PAGE, PAGE};

/// The part of a slot that pools' starts are spread over; the rest is a pool's greatest size.
const STAGGER: u64 = (WINDOW_ENTRIES as u64) << WINDOW_BITS;
const CAPACITY: u64 = (1 << SLOT_BITS) - STAGGER - 2 * HUGE_PAGE;
/// A small pool doubles until it grows by this much at a time.
const LARGEST_SMALL_STEP: u64 = 256 << 10;
/// A pool this large may hold room that a program under a limit will want back.
const WATCHED_FROM: u64 = 1 << 20;

impl Engine {
    pub fn new_pool(&mut self, size: usize) -> Option<PoolId> {
        let object_bytes = size.next_multiple_of(8);
        let id = Some(self.pools.len()).filter(|&id| id < MAX_POOLS)? as PoolId;
        // Golden-ratio steps keep pools apart in the window table, and odd pages in the caches.
        let window = (self
            .space
            .seed
            .wrapping_add(u64::from(id))
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            >> 32)
            % WINDOW_ENTRIES as u64;
        let base = ARENA_START
            + (u64::from(id) << SLOT_BITS)
            + (window << WINDOW_BITS)
            + (1 + u64::from(id) % 31) * PAGE;
        let (pool, stride) = (super::get(id), stride_of(object_bytes) as u64);
        let descriptor = pool.descriptor();
        descriptor.base.store(base, Relaxed);
        descriptor.groups.store(pool.group_address(0), Relaxed);
        descriptor.first.store(base + stride, Relaxed);
        descriptor
            .inverse
            .store(descriptors::inverse(stride), Relaxed);
        descriptor
            .reciprocal
            .store(descriptors::reciprocal(stride).0, Relaxed);
        pool.pool.object_bytes.store(object_bytes as u16, Relaxed);
        pool.pool.stride.store(stride as u16, Release);
        self.pools.push(PoolState {
            size,
            sites: Vec::new(),
            stays_wide: None,
            variable_size: false,
            planned: None,
            last_layout: None,
            compressions: 0,
            expansions: 0,
            widenings: 0,
            slow_faults: 0,
            fruitless: Default::default(),
            view: View::empty(base),
            words: Vec::new(),
            pairs: Vec::new(),
        });
        Some(id)
    }

    pub(super) fn state(&mut self, pool: PoolId) -> &mut PoolState {
        &mut self.pools[usize::from(pool)]
    }

    pub(super) fn word(&mut self, pool: PoolId, offset: usize) -> &mut Word {
        let words = &mut self.state(pool).words;
        words.resize(super::get(pool).stride() / 8, Word::default());
        &mut words[offset / 8]
    }

    /// Makes sure that `id` has a group to hand out, unless it is full or memory has run out.
    pub fn grow(&mut self, id: PoolId) -> Option<()> {
        let pool = super::get(id);
        if pool.groups_used() < pool.pool.committed.load(Relaxed) {
            return Some(());
        }
        POOLING.load(Relaxed).then_some(())?;
        if super::is_sweep_due() {
            self.sweep();
        }
        self.review_links(id);
        if pool.generation().is_none() && self.is_ripe(id) {
            self.compress(id);
            self.restore_ballast();
        }
        // Only while it watches can the runtime make way for the program's own `mmap`.
        if pool.wide_bytes() >= WATCHED_FROM {
            self.watch_if_limited();
        }
        POOLING.load(Relaxed).then_some(())?;
        let limit = self.next_limit(pool);
        if limit * pool.stride() as u64 > CAPACITY {
            return None;
        }
        if let Some(generation) = pool
            .generation()
            .filter(|generation| limit > generation.capacity)
        {
            self.change_layout(id, generation.layout.fields(), None);
            self.restore_ballast();
            return self.grow(id);
        }
        self.commit(pool, limit).or_else(|| {
            self.retreat(Reason::OutOfSpace);
            None
        })
    }

    /// Gives memory to the indices below `limit`.
    fn commit(&mut self, pool: Handle, limit: u64) -> Option<()> {
        let added = (limit - pool.limit()) * pool.stride() as u64;
        (pool.generation().is_none() || self.hold_ballast(added)).then_some(())?;
        let groups_end = |limit: u64| sys::page_up(pool.group_address(limit / GROUP));
        let groups = View {
            start: groups_end(pool.limit()),
            end: groups_end(limit),
        };
        sys::map_at(groups.start, groups.len(), sys::READ_WRITE)?;
        if self
            .state(pool.id)
            .view
            .grow_eagerly_to(view_end(pool, limit))
            .is_none()
        {
            { groups }.drop_below(groups.end);
            return None;
        }
        pool.descriptor().reach.store(limit - 1, Release);
        if let Some(generation) = pool.generation() {
            table().generations[generation.number as usize]
                .limit
                .store(limit, Release);
        }
        pool.pool.committed.store(limit / GROUP, Release);
        Some(())
    }

    fn next_limit(&mut self, pool: Handle) -> u64 {
        let object = pool
            .generation()
            .map_or(pool.stride(), |generation| generation.layout.record_bytes())
            as u64;
        let view = &mut self.state(pool.id).view;
        let mut end = view.end + view.len().clamp(PAGE, LARGEST_SMALL_STEP);
        if view.len() >= HUGE_FROM {
            // Mapped to the boundary at once, or the kernel could not use a huge page.
            end = (view.end + 1).next_multiple_of(HUGE_PAGE);
            if view.grow_to(end).is_none() {
                return pool.limit() + GROUP;
            }
        }
        let objects = (end - view.start).saturating_sub(SLACK) / object;
        let limit = objects - objects % GROUP;
        if limit <= pool.limit() && view.len() >= HUGE_FROM {
            self.next_limit(pool)
        } else {
            limit.max(pool.limit() + GROUP)
        }
    }
}

/// The runtime reads 8 bytes of a record at a time, wherever in it the field is.
pub(super) const SLACK: u64 = 8;

/// How far the current view must be mapped for indices below `limit`.
fn view_end(pool: Handle, limit: u64) -> u64 {
    pool.generation().map_or(pool.address(limit), |generation| {
        generation.record(limit) + SLACK
    })
}

impl Engine {
    pub fn mapped_bytes(&self, id: PoolId) -> u64 {
        self.pools[usize::from(id)].view.len()
    }

    /// What an expansion would need beyond what the pool has.
    pub fn room_to_expand(&self, id: PoolId) -> u64 {
        let pool = super::get(id);
        let wide = pool
            .generation()
            .map_or(0, |_| pool.limit() * pool.stride() as u64);
        (wide + wide / LIVE_SHARE).saturating_sub(self.mapped_bytes(id))
    }

    /// Takes a part of the address space for a pool's records, with room to grow.
    pub(super) fn reserve_records(
        &mut self,
        pool: Handle,
        record_bytes: u64,
    ) -> Result<(View, u64), Reason> {
        let most = CAPACITY / pool.stride() as u64;
        let capacity = (pool.limit() * 1024)
            .max((64 << 20) / record_bytes)
            .min(most);
        // Just below a huge page, since only what is before the first one goes without.
        let start = self.space.next_records - (1 + u64::from(pool.id) % 31) * PAGE;
        let next = (start + capacity * record_bytes).next_multiple_of(HUGE_PAGE) + 2 * HUGE_PAGE;
        if next > super::RECORDS.end {
            return Err(Reason::OutOfSpace);
        }
        self.space.next_records = next;
        Ok((View::empty(start), capacity))
    }
}
