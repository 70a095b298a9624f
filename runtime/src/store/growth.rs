//! Making pools, and giving them memory.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use analysis::layout::{Field, Hints, MAX_OBJECT_BYTES, WINDOW_BITS, stride_of};
use emitter::PoolId;
use emitter::descriptors::{
    self, ARENA_START, GROUP, KEPT_BITS, MAX_POOLS, SLOT_BITS, WINDOW_ENTRIES,
};

use super::chunks::{Home, SLACK, chunks_below};
use super::codec::Windows;
use super::exceptions::Exceptions;
use super::view::View;
use super::{CLOSED, Contents, EPOCH, Generation, Handle, table};
use crate::os::ranges::{RECORDS, STAGING};
use crate::os::sys::{self, Errno, HUGE_PAGE, PAGE};
use crate::policy::memory::{HUGE_FROM, LARGEST_SMALL_STEP, affords_huge_page};

/// The part of a slot that pools' starts are spread over; the rest is a pool's greatest size.
const STAGGER: u64 = (WINDOW_ENTRIES as u64) << WINDOW_BITS;
const CAPACITY: u64 = (1 << SLOT_BITS) - STAGGER - 2 * HUGE_PAGE;
/// The same for blocks. With any stride, that keeps a reciprocal exact and an index below the outliers' bit.
pub const BLOCKS_CAPACITY: u64 = (8 << KEPT_BITS) - 2 * HUGE_PAGE;

pub struct Store {
    pub(super) pools: Vec<PoolState>,
    next_records: u64,
    pub next_generation: u32,
    pub(super) windows: Windows,
    /// Shifts every pool, as ASLR would the heap.
    seed: u64,
    /// What an index has until its pool outgrows that.
    pub(super) index_bytes: u8,
    /// Pools are large by the time that they are compressed.
    pub(super) mature: bool,
    pub(super) staging_root: View,
}

pub(super) struct PoolState {
    /// The current view, from its start to where growth maps next. Chunks that are elsewhere are holes in it.
    view: View,
    /// By chunk.
    pub homes: Vec<Option<&'static Generation>>,
    /// In all views.
    pub mapped: u64,
    /// Some of that has gone back to the kernel.
    pub has_holes: bool,
    /// Its pages may be touched here and there, so it gets no huge ones.
    pub is_sparse: bool,
    /// A limit that it is about to jump to.
    pub wanted: u64,
    /// The last generation that it has had.
    pub latest: Option<&'static Generation>,
    pub words: Vec<Word>,
    /// The offsets at which threads move two words atomically.
    pub pairs: Vec<usize>,
    pub exceptions: Exceptions,
    /// The fields that its census found, if some have been made hops.
    pub before_hops: Vec<Field>,
}

/// What is known of one word of a pool's objects.
#[derive(Clone, Copy, Default)]
pub(super) struct Word {
    pub hints: Hints,
    /// Windows that it has spent on values that are no addresses.
    pub strays: u8,
}

fn capacity(pool: Handle) -> u64 {
    if pool.has_blocks() {
        BLOCKS_CAPACITY
    } else {
        CAPACITY
    }
}

/// The stride comes last, since it is what makes a pool exist.
fn describe(pool: Handle, contents: Contents, object_bytes: usize, stride: u64) {
    let descriptor = pool.descriptor();
    (descriptor.base).store(descriptor.first.load(Relaxed) - stride, Relaxed);
    (descriptor.inverse).store(descriptors::inverse(stride), Relaxed);
    (descriptor.reciprocal).store(descriptors::reciprocal(stride).0, Relaxed);
    pool.pool.contents.store(contents as u8, Relaxed);
    pool.pool.object_bytes.store(object_bytes as u16, Relaxed);
    pool.pool.stride.store(stride as u16, Release);
}

impl Store {
    pub fn new(index_bytes: u8, mature: bool) -> Self {
        let seed = sys::random();
        Self {
            pools: Vec::new(),
            next_records: RECORDS.start + (1 + (seed >> 48)) * HUGE_PAGE,
            next_generation: 0,
            windows: Windows::default(),
            seed,
            index_bytes,
            mature,
            staging_root: View::empty(STAGING.start),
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
        self.add_pool(Contents::Objects, object_bytes, stride_of(object_bytes))
    }

    /// A pool of blocks, with cells of this size if that is known.
    pub fn new_pool_of_blocks(&mut self, cell_bytes: Option<usize>) -> Option<PoolId> {
        let contents = cell_bytes.map_or(Contents::Bytes, |_| Contents::Cells);
        // With the largest stride, finding the cells can only add groups.
        let stride = cell_bytes.unwrap_or(MAX_OBJECT_BYTES);
        self.add_pool(contents, stride, stride)
    }

    fn add_pool(
        &mut self,
        contents: Contents,
        object_bytes: usize,
        stride: usize,
    ) -> Option<PoolId> {
        let id = Some(self.pools.len()).filter(|&id| id < MAX_POOLS)? as PoolId;
        // Golden-ratio steps keep pools apart in the window table, and odd pages in the caches.
        let window = (self
            .seed
            .wrapping_add(u64::from(id))
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            >> 32)
            % WINDOW_ENTRIES as u64;
        let first = ARENA_START
            + (u64::from(id) << SLOT_BITS)
            + (window << WINDOW_BITS)
            + (1 + u64::from(id) % 31) * PAGE;
        let pool = super::get(id);
        pool.descriptor().first.store(first, Relaxed);
        describe(pool, contents, object_bytes, stride as u64);
        self.pools.push(PoolState {
            view: View::empty(Home(pool, None).start(0)),
            homes: Vec::new(),
            mapped: 0,
            has_holes: false,
            is_sparse: contents != Contents::Objects,
            wanted: 0,
            latest: None,
            words: Vec::new(),
            pairs: Vec::new(),
            exceptions: Exceptions::new(pool),
            before_hops: Vec::new(),
        });
        Some(id)
    }

    /// Gives a pool that is on trial its cells, and this `limit`, which must reach at least as far as the old one.
    pub fn cut_into_cells(
        &mut self,
        pool: Handle,
        cell_bytes: usize,
        limit: u64,
    ) -> Result<(), Errno> {
        let (used, filled) = (pool.objects().saturating_sub(1), pool.wide_bytes());
        let used_bytes = used * pool.stride() as u64;
        self.grow_view(pool, pool.address(1).0 + (limit - 1) * cell_bytes as u64)?;
        pool.count_chunks(pool.home(), -(pool.chunks() as i64));
        describe(pool, Contents::Cells, cell_bytes, cell_bytes as u64);
        pool.pool.committed.store(0, Release);
        self.state(pool).homes.clear();
        self.commit(pool, limit)?;
        pool.hand_out_to(1 + used_bytes.div_ceil(cell_bytes as u64));
        pool.pool.most_filled.store(0, Relaxed);
        pool.set_filled(filled / cell_bytes as u64);
        Ok(())
    }

    /// Closes or opens the part of a pool on trial that is in `range`. If the kernel has no mapping left for that, all
    /// of it is opened.
    pub fn protect(&mut self, pool: Handle, range: Range<u64>, protection: libc::c_int) {
        let all = self.state(pool).view;
        let part = View {
            start: range.start.clamp(all.start, all.end),
            end: range.end.clamp(all.start, all.end),
        };
        if part.protect(protection).is_err() {
            _ = all.protect(sys::READ_WRITE);
        }
        EPOCH.fetch_add(1, SeqCst);
    }

    pub fn set_dense(&mut self, pool: Handle, is_dense: bool) {
        self.state(pool).is_sparse = !is_dense;
    }

    /// The limit that the pool should grow to, of at least `wanted`, unless it is full.
    pub fn next_limit(&mut self, pool: Handle, wanted: u64) -> Option<u64> {
        let state = self.state(pool);
        state.wanted = wanted.next_multiple_of(GROUP);
        let limit = match state.is_sparse {
            true => state.wanted,
            false => state.wanted.max(self.step(pool)),
        };
        Some(limit).filter(|limit| limit * pool.stride() as u64 <= capacity(pool))
    }

    fn step(&mut self, pool: Handle) -> u64 {
        let (home, least) = (pool.home(), pool.limit() + GROUP);
        if self.stray_tail(pool).is_some() {
            return least;
        }
        let view = self.state(pool).view;
        let first = home.place().of(1);
        let mut end = view.end.max(first)
            + view
                .end
                .saturating_sub(first)
                .clamp(PAGE, LARGEST_SMALL_STEP);
        if view.len() >= HUGE_FROM {
            // Mapped to the boundary at once, or the kernel could not use a huge page.
            let boundary = (view.end + 1).next_multiple_of(HUGE_PAGE);
            let is_largest = self.pools.iter().all(|it| it.view.len() <= view.len());
            end = match is_largest
                || affords_huge_page(self.unused_in_huge_pages(), self.mapped_bytes())
            {
                true => boundary,
                false => end.min(boundary),
            };
            if self.grow_view(pool, end).is_err() {
                return least;
            }
        }
        let objects = (end - home.place().base - SLACK) / home.place().step;
        let limit = objects - objects % GROUP;
        if limit < least && view.len() >= HUGE_FROM {
            self.step(pool)
        } else {
            limit.max(least)
        }
    }

    fn grow_view(&mut self, pool: Handle, end: u64) -> Result<(), Errno> {
        let state = self.state(pool);
        let before = state.view.end;
        match state.is_sparse {
            true => state.view.map_to(end).map(drop),
            false => state.view.grow_eagerly_to(end),
        }?;
        state.mapped += state.view.end - before;
        Ok(())
    }

    /// The home of the last chunk, if that is not the current view.
    fn stray_tail(&self, pool: Handle) -> Option<Home> {
        let home = self.home(pool, pool.chunks().checked_sub(1)?);
        (!home.is(pool.home())).then_some(home)
    }

    /// Where the current view ends, if nothing is mapped ahead.
    fn tight_end(&self, pool: Handle) -> u64 {
        match self.stray_tail(pool) {
            Some(_) => pool.home().start(pool.chunks()),
            None => pool.home().span(0..pool.chunks(), pool.limit()).end,
        }
    }

    /// Unmaps what the current view has beyond the pool's limit.
    pub(super) fn trim(&mut self, pool: Handle) {
        let (end, state) = (self.tight_end(pool), self.state(pool));
        state.mapped -= state.view.end.saturating_sub(end);
        state.view.drop_above(end);
    }

    /// For when the current view or the home of the last chunk has changed, after a [`Self::trim`].
    pub(super) fn restart_view(&mut self, pool: Handle) {
        let (start, end) = (pool.home().start(0), self.tight_end(pool));
        self.state(pool).view = View { start, end };
    }

    fn unused_in_huge_pages(&self) -> u64 {
        (super::all().zip(&self.pools))
            .filter(|(_, state)| state.view.len() >= HUGE_FROM)
            .map(|(pool, state)| {
                state
                    .view
                    .end
                    .saturating_sub(pool.home().place().of(pool.objects()))
            })
            .sum()
    }

    /// Gives memory to the indices below `limit`, which its generation must have addresses for.
    pub fn commit(&mut self, pool: Handle, limit: u64) -> Result<(), Errno> {
        let (before, after, stray) = (pool.chunks(), chunks_below(limit), self.stray_tail(pool));
        if stray.is_none() || after > before {
            self.grow_view(pool, pool.home().end(limit))?;
        }
        if let Some(home) = stray {
            let [old, new] = [pool.limit(), limit].map(|it| home.span(before - 1..before, it).end);
            sys::map_at(old, new - old, sys::READ_WRITE)?;
            self.state(pool).mapped += new - old;
        }
        (self.state(pool).homes).resize(after as usize, pool.generation());
        pool.count_chunks(pool.home(), (after - before) as i64);
        if pool.has_cells() || !pool.has_blocks() {
            pool.descriptor().reach.store(limit - 1, Release);
        }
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
        self.trim(pool);
        let (before, used) = (
            pool.limit(),
            pool.pool.used.fetch_or(CLOSED, SeqCst) & !CLOSED,
        );
        let kept = chunks_below(used * GROUP);
        for chunk in kept.saturating_sub(1)..pool.chunks() {
            let home = self.home(pool, chunk);
            let [mut old, new] = [before, used * GROUP].map(|it| home.span(chunk..chunk + 1, it));
            self.state(pool).mapped -= old.end - new.end;
            old.drop_above(new.end);
            pool.count_chunks(home, -i64::from(chunk >= kept));
        }
        self.state(pool).homes.truncate(kept as usize);
        pool.pool.committed.store(used, SeqCst);
        self.restart_view(pool);
    }

    pub fn exceptions(&self, pool: Handle) -> &Exceptions {
        &self.pools[usize::from(pool.id)].exceptions
    }

    pub fn mapped_bytes(&self) -> u64 {
        self.pools.iter().map(|state| state.mapped).sum()
    }

    /// What it would take, beyond what is mapped, to expand every pool once `next` is compressed too.
    pub fn room_to_expand(&self, next: Option<PoolId>) -> u64 {
        let room = |(pool, state): (Handle, &PoolState)| {
            let is_hidden = !pool.is_wide() || Some(pool.id) == next;
            let wide = u64::from(is_hidden) * (pool.limit() * pool.stride() as u64 + PAGE);
            wide.saturating_sub(state.mapped)
        };
        super::all().zip(&self.pools).map(room).sum()
    }

    /// Takes addresses for a pool's records: where they start, and how many indices they have room for.
    pub(super) fn claim_records(&mut self, pool: Handle, record_bytes: u64) -> Option<(u64, u64)> {
        let most = capacity(pool) / pool.stride() as u64;
        let capacity = (pool.limit().max(self.state(pool).wanted) * 1024)
            .max((64 << 20) / record_bytes)
            .min(most);
        // Just below a huge page, since only what is before the first one goes without.
        let start = self.next_records - (1 + u64::from(pool.id) % 31) * PAGE;
        let next = (start + capacity * record_bytes).next_multiple_of(HUGE_PAGE) + 2 * HUGE_PAGE;
        self.next_records = Some(next).filter(|&next| next <= RECORDS.end)?;
        Some((start, capacity))
    }
}
