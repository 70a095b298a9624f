//! Making pools, and giving them memory.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use analysis::layout::{Hints, WINDOW_BITS, stride_of};
use emitter::PoolId;
use emitter::descriptors::{self, ARENA_START, GROUP, MAX_POOLS, SLOT_BITS, WINDOW_ENTRIES};

use super::codec::Windows;
use super::view::View;
use super::{CLOSED, Handle, table};
use crate::os::ranges::RECORDS;
use crate::os::sys::{self, Errno, HUGE_PAGE, PAGE};
use crate::policy::memory::{HUGE_FROM, LARGEST_SMALL_STEP, affords_huge_page};

/// The part of a slot that pools' starts are spread over; the rest is a pool's greatest size.
const STAGGER: u64 = (WINDOW_ENTRIES as u64) << WINDOW_BITS;
const CAPACITY: u64 = (1 << SLOT_BITS) - STAGGER - 2 * HUGE_PAGE;
/// The runtime reads 8 bytes of a record at a time, wherever in it the field is.
pub(super) const SLACK: u64 = 8;
/// A switch needs at most one part in this many of the wide view for its own lists.
const LISTS_SHARE: u64 = 64;

pub struct Store {
    pools: Vec<PoolState>,
    next_records: u64,
    pub next_generation: u32,
    pub(super) windows: Windows,
    /// Shifts every pool, as ASLR would the heap.
    seed: u64,
    pub(super) short_indices: bool,
    /// Pools are large by the time that they are compressed.
    pub(super) mature: bool,
}

pub(super) struct PoolState {
    /// The mapping of whichever view is current.
    pub view: View,
    pub words: Vec<Word>,
    /// The offsets at which threads move two words atomically.
    pub pairs: Vec<usize>,
}

/// What is known of one word of a pool's objects.
#[derive(Clone, Copy, Default)]
pub(super) struct Word {
    pub hints: Hints,
    /// Windows that it has spent on values that are no addresses.
    pub strays: u8,
}

impl Store {
    pub fn new(short_indices: bool, mature: bool) -> Self {
        let seed = sys::random();
        Self {
            pools: Vec::new(),
            next_records: RECORDS.start + (1 + (seed >> 48)) * HUGE_PAGE,
            next_generation: 0,
            windows: Windows::default(),
            seed,
            short_indices,
            mature,
        }
    }

    pub fn count(&self) -> usize {
        self.pools.len()
    }

    pub(super) fn state(&mut self, pool: Handle) -> &mut PoolState {
        &mut self.pools[usize::from(pool.id)]
    }

    pub fn new_pool(&mut self, size: usize) -> Option<PoolId> {
        let object_bytes = size.next_multiple_of(8);
        let id = Some(self.pools.len()).filter(|&id| id < MAX_POOLS)? as PoolId;
        // Golden-ratio steps keep pools apart in the window table, and odd pages in the caches.
        let window = (self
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
            view: View::empty(base),
            words: Vec::new(),
            pairs: Vec::new(),
        });
        Some(id)
    }

    /// The limit that the pool should grow to, unless it is full.
    pub fn next_limit(&mut self, pool: Handle) -> Option<u64> {
        Some(self.step(pool)).filter(|limit| limit * pool.stride() as u64 <= CAPACITY)
    }

    fn step(&mut self, pool: Handle) -> u64 {
        let object = pool
            .generation()
            .map_or(pool.stride(), |generation| generation.layout.record_bytes())
            as u64;
        let takes_huge_page = self.state(pool).view.len() >= HUGE_FROM
            && affords_huge_page(self.unused_in_huge_pages(), self.mapped_bytes());
        let view = &mut self.state(pool).view;
        let mut end = view.end + view.len().clamp(PAGE, LARGEST_SMALL_STEP);
        if view.len() >= HUGE_FROM {
            // Mapped to the boundary at once, or the kernel could not use a huge page.
            let boundary = (view.end + 1).next_multiple_of(HUGE_PAGE);
            end = if takes_huge_page {
                boundary
            } else {
                end.min(boundary)
            };
            if view.grow_eagerly_to(end).is_err() {
                return pool.limit() + GROUP;
            }
        }
        let objects = (end - view.start).saturating_sub(SLACK) / object;
        let limit = objects - objects % GROUP;
        if limit <= pool.limit() && view.len() >= HUGE_FROM {
            self.step(pool)
        } else {
            limit.max(pool.limit() + GROUP)
        }
    }

    fn unused_in_huge_pages(&self) -> u64 {
        (super::all().zip(&self.pools))
            .filter(|(_, state)| state.view.len() >= HUGE_FROM)
            .map(|(pool, state)| state.view.end.saturating_sub(pool.place_of(pool.objects())))
            .sum()
    }

    /// Gives memory to the indices below `limit`, which its generation must have addresses for.
    pub fn commit(&mut self, pool: Handle, limit: u64) -> Result<(), Errno> {
        let slack = pool.generation().map_or(0, |_| SLACK);
        self.state(pool)
            .view
            .grow_eagerly_to(pool.place_of(limit) + slack)?;
        pool.descriptor().reach.store(limit - 1, Release);
        if let Some(generation) = pool.generation() {
            table().generations[generation.number as usize]
                .limit
                .store(limit, Release);
        }
        pool.pool.committed.store(limit / GROUP, Release);
        Ok(())
    }

    /// Takes from the pool, for good, the groups that it has never handed out.
    pub fn close(&mut self, pool: Handle) {
        let used = pool.pool.used.fetch_or(CLOSED, SeqCst) & !CLOSED;
        pool.pool.committed.store(used, SeqCst);
        if pool.generation().is_none() {
            self.state(pool)
                .view
                .drop_above(pool.address(pool.limit()).0);
        }
    }

    pub fn mapped_bytes(&self) -> u64 {
        self.pools.iter().map(|state| state.view.len()).sum()
    }

    /// What it would take, beyond what is mapped, to expand every pool once `next` is compressed too.
    pub fn room_to_expand(&self, next: Option<PoolId>) -> u64 {
        let room = |(pool, state): (Handle, &PoolState)| {
            let is_hidden = pool.generation().is_some() || Some(pool.id) == next;
            let wide = u64::from(is_hidden) * pool.limit() * pool.stride() as u64;
            (wide + wide / LISTS_SHARE).saturating_sub(state.view.len())
        };
        super::all().zip(&self.pools).map(room).sum()
    }

    /// Takes addresses for a pool's records, and says how many indices they have room for.
    pub(super) fn claim_records(&mut self, pool: Handle, record_bytes: u64) -> Option<(View, u64)> {
        let most = CAPACITY / pool.stride() as u64;
        let capacity = (pool.limit() * 1024)
            .max((64 << 20) / record_bytes)
            .min(most);
        // Just below a huge page, since only what is before the first one goes without.
        let start = self.next_records - (1 + u64::from(pool.id) % 31) * PAGE;
        let next = (start + capacity * record_bytes).next_multiple_of(HUGE_PAGE) + 2 * HUGE_PAGE;
        self.next_records = Some(next).filter(|&next| next <= RECORDS.end)?;
        Some((View::empty(start), capacity))
    }
}
