//! Pools: objects of one size, in one of two views. It knows nothing of malloc or of code.
//!
//! Each pool owns a slot of the arena. Only what is in use is mapped: a hidden or retired view is
//! not, and the runtime lets nothing else be mapped there.
//!
//! A [`Handle`] is what threads use without the lock, and the [`Store`] has the rest.

pub mod access;
pub mod cells;
mod chunks;
pub mod codec;
mod convert;
pub mod exceptions;
mod growth;
mod layouts;
pub mod routes;
mod sample;
mod switch;
pub mod touched;
mod view;

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU16, AtomicU64};

use analysis::layout::{Layout, Packing};
use emitter::PoolId;
use emitter::descriptors::{ARENA_START, GROUP, MAX_POOLS, PoolDescriptor, SLOT_BITS, Table};

pub use chunks::{CHUNK_OBJECTS, Home, Stuck};
pub use convert::Misfit;
pub use growth::{BLOCKS_CAPACITY, Store};
pub use layouts::Change;
pub use sample::Sample;

use crate::os::phase::THREADED;
use crate::os::ranges::TABLE;
use crate::os::sys::{self, Errno};

/// Where a pool's objects were at one moment. A loop keeps this in registers, where it would load each atomic again.
#[derive(Clone, Copy)]
struct Spacing {
    base: u64,
    stride: u64,
    inverse: u64,
    reach: u64,
}

impl Spacing {
    #[inline(always)]
    fn address(self, index: u64) -> u64 {
        self.base.wrapping_add(index.wrapping_mul(self.stride))
    }

    #[inline(always)]
    fn index_of(self, address: u64) -> Option<u64> {
        let distance = address.wrapping_sub(self.base).wrapping_mul(self.inverse);
        let index = distance.rotate_right(self.stride.trailing_zeros());
        (index.wrapping_sub(1) < self.reach).then_some(index)
    }
}

/// Counts switches and conversions, so that code which faulted can tell whether one was the cause.
pub static EPOCH: AtomicU64 = AtomicU64::new(0);

/// Nothing is ever mapped here.
pub const NOWHERE: u64 = ARENA_START - 1;

/// An address in a wide view: the only kind that the program sees.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wide(pub u64);

/// The address of a record, which only the runtime and emitted code see.
#[derive(Clone, Copy)]
pub struct Record(pub u64);

impl Wide {
    /// # Safety
    /// The pool must be [`Handle::is_wide`], and stay so while the caller holds the lock.
    pub unsafe fn word(self, offset: usize) -> u64 {
        // SAFETY: the caller's. Other threads may be writing to it.
        unsafe { ((self.0 + offset as u64) as *const u64).read_volatile() }
    }
}

/// Alignment matters only for atomicity, so a program pays for it once it has threads.
pub fn packing() -> Packing {
    if THREADED.load(Relaxed) {
        Packing::Aligned
    } else {
        Packing::Tight
    }
}

pub fn map_table() -> Result<u64, Errno> {
    sys::map_at(TABLE.start, TABLE.end - TABLE.start, sys::READ_WRITE)
}

#[inline(always)]
pub fn table() -> &'static Table {
    // SAFETY: mapped for ever before the first pool exists, and all zeros is a valid table.
    unsafe { &*(TABLE.start as *const Table) }
}

/// One layout of one pool. Never freed, so that threads can use it without the lock.
pub struct Generation {
    pub number: u32,
    pub layout: Layout,
    /// Where record 0 would be.
    pub pool_base: u64,
    /// The indices that its part of the range for records has room for.
    pub capacity: u64,
    /// For each word, the position of its first field.
    first_fields: Vec<u16>,
    /// A record of zeros is an object of zeros.
    keeps_zero: bool,
}

impl Generation {
    fn record(&self, index: u64) -> Record {
        Record(self.pool_base + index * self.layout.record_bytes() as u64)
    }
}

/// What a pool is made of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contents {
    /// Each is an allocation.
    Objects,
    /// An allocation is a *block* of many.
    Cells,
    /// Blocks in which no cells are known. Its stride means nothing, and no index leads there.
    Bytes,
}

/// Set in a pool's count of used groups once no more may be.
const CLOSED: u64 = 1 << 63;

#[repr(align(64))]
struct Pool {
    object_bytes: AtomicU16,
    stride: AtomicU16,
    contents: AtomicU8,
    /// Every chunk is wide, for good.
    pinned: AtomicBool,
    /// Its last census found that its objects mostly point to their neighbours.
    has_near_links: AtomicBool,
    /// Null while the pool is wide.
    generation: AtomicPtr<Generation>,
    /// Groups that have ever been handed out, with [`CLOSED`], and groups that have memory.
    used: AtomicU64,
    committed: AtomicU64,
    slow_accesses: AtomicU64,
    /// Its chunks that are in records, and the sum over all chunks of what an object takes there.
    packed: AtomicU64,
    steps: AtomicU64,
    /// About how many of the cells that have been handed out take no memory, being untouched or freed.
    vacant: AtomicU64,
    /// The most that have been seen to take some.
    most_filled: AtomicU64,
    shelves: exceptions::Directory,
}

static POOLS: [Pool; MAX_POOLS] = [const {
    Pool {
        object_bytes: AtomicU16::new(0),
        stride: AtomicU16::new(0),
        contents: AtomicU8::new(Contents::Objects as u8),
        pinned: AtomicBool::new(false),
        has_near_links: AtomicBool::new(false),
        generation: AtomicPtr::new(std::ptr::null_mut()),
        used: AtomicU64::new(0),
        committed: AtomicU64::new(0),
        slow_accesses: AtomicU64::new(0),
        packed: AtomicU64::new(0),
        steps: AtomicU64::new(0),
        vacant: AtomicU64::new(0),
        most_filled: AtomicU64::new(0),
        shelves: exceptions::Directory {
            start: AtomicU64::new(0),
            len: AtomicU64::new(0),
        },
    }
}; MAX_POOLS];

/// A pool and its number.
#[derive(Clone, Copy)]
pub struct Handle {
    pub id: PoolId,
    pool: &'static Pool,
}

#[inline(always)]
pub fn get(id: PoolId) -> Handle {
    Handle {
        id,
        pool: &POOLS[usize::from(id) % MAX_POOLS],
    }
}

/// Every pool that has been made. This needs no lock.
pub fn all() -> impl Iterator<Item = Handle> + Clone {
    (0..MAX_POOLS as PoolId)
        .map(get)
        .take_while(|pool| pool.stride() != 0)
}

/// The pool in whose slot `address` is.
#[inline(always)]
pub fn containing(address: u64) -> Option<Handle> {
    let slot = (address >> SLOT_BITS).wrapping_sub(ARENA_START >> SLOT_BITS);
    (slot < MAX_POOLS as u64)
        .then(|| get(slot as PoolId))
        .filter(|pool| pool.stride() != 0)
}

impl Handle {
    #[inline(always)]
    pub fn descriptor(self) -> &'static PoolDescriptor {
        &table().pools[usize::from(self.id) % MAX_POOLS]
    }

    #[inline(always)]
    pub fn base(self) -> u64 {
        self.descriptor().base.load(Relaxed)
    }

    /// Where object 1 is. Unlike the base, that stays the same when a pool is given its cells.
    #[inline(always)]
    pub fn first(self) -> u64 {
        self.descriptor().first.load(Relaxed)
    }

    #[inline(always)]
    pub fn stride(self) -> usize {
        self.pool.stride.load(Relaxed).into()
    }

    #[inline(always)]
    pub fn object_bytes(self) -> usize {
        self.pool.object_bytes.load(Relaxed).into()
    }

    #[inline(always)]
    pub fn generation(self) -> Option<&'static Generation> {
        // SAFETY: null, or leaked and complete before it was published.
        unsafe { self.pool.generation.load(Acquire).as_ref() }
    }

    #[inline(always)]
    pub fn has_blocks(self) -> bool {
        self.pool.contents.load(Relaxed) != Contents::Objects as u8
    }

    pub fn has_cells(self) -> bool {
        self.pool.contents.load(Relaxed) == Contents::Cells as u8
    }

    /// Whether its one block is still to show what it holds. Parts of that are closed meanwhile.
    pub fn is_on_trial(self) -> bool {
        self.has_blocks() && !self.has_cells() && !self.is_pinned()
    }

    /// The view that its chunks are brought to.
    pub fn home(self) -> Home {
        Home(self, self.generation())
    }

    pub fn chunks(self) -> u64 {
        chunks::chunks_below(self.limit())
    }

    /// Whether it has no generation, and no chunk that an expansion has left in records.
    pub fn is_wide(self) -> bool {
        self.generation().is_none() && self.pool.packed.load(Relaxed) == 0
    }

    fn count_chunks(self, home: Home, count: i64) {
        let add =
            |sum: &AtomicU64, each: u64| sum.fetch_add((count as u64).wrapping_mul(each), Relaxed);
        add(&self.pool.packed, home.1.is_some().into());
        add(&self.pool.steps, home.place().step);
    }

    pub fn is_pinned(self) -> bool {
        self.pool.pinned.load(Acquire)
    }

    pub fn has_near_links(self) -> bool {
        self.pool.has_near_links.load(Relaxed)
    }

    pub fn slow_accesses(self) -> u64 {
        self.pool.slow_accesses.load(Relaxed)
    }

    /// One may be lost in a race.
    pub fn count_slow_access(self) {
        self.pool
            .slow_accesses
            .store(self.slow_accesses() + 1, Relaxed);
    }

    /// For a pool that is wide and will stay so. The kernel may then have any address in it.
    pub fn pin(self) {
        self.pool.pinned.store(true, SeqCst);
    }

    #[inline(always)]
    fn spacing(self) -> Spacing {
        let descriptor = self.descriptor();
        Spacing {
            base: self.base(),
            stride: self.stride() as u64,
            inverse: descriptor.inverse.load(Relaxed),
            reach: descriptor.reach.load(Relaxed),
        }
    }

    #[inline(always)]
    pub fn address(self, index: u64) -> Wide {
        Wide(self.base() + index * self.stride() as u64)
    }

    /// The index of the object that starts at `address`.
    #[inline(always)]
    pub fn index_of(self, address: u64) -> Option<u64> {
        self.spacing().index_of(address)
    }

    /// The index of the object that `address` is in, and the offset into it.
    #[inline]
    pub fn locate(self, address: u64) -> Option<(u64, usize)> {
        let (distance, stride) = (address.checked_sub(self.base())?, self.stride() as u64);
        Some((distance / stride, (distance % stride) as usize))
            .filter(|place| (1..self.limit()).contains(&place.0))
    }

    /// The objects that have any of these addresses.
    pub fn indices_of(self, range: Range<u64>) -> Range<u64> {
        let stride = self.stride() as u64;
        (range.start - self.base()) / stride..(range.end - self.base()).div_ceil(stride)
    }

    /// One more than the highest index that has memory.
    pub fn limit(self) -> u64 {
        self.pool.committed.load(Acquire) * GROUP
    }

    pub fn groups_used(self) -> u64 {
        self.pool.used.load(SeqCst) & !CLOSED
    }

    /// What its [`Self::filled`] objects take in the wide view.
    pub fn wide_bytes(self) -> u64 {
        self.filled() * self.stride() as u64
    }

    /// How many objects have ever been handed out, with the null one.
    pub fn objects(self) -> u64 {
        self.groups_used() * GROUP
    }

    /// Those, without the cells that take no memory.
    pub fn filled(self) -> u64 {
        self.objects()
            .saturating_sub(self.pool.vacant.load(Relaxed))
    }

    pub fn set_filled(self, cells: u64) {
        (self.pool.vacant).store(self.objects().saturating_sub(cells), Relaxed);
        self.pool.most_filled.fetch_max(cells, Relaxed);
    }

    pub fn most_filled(self) -> u64 {
        self.filled().max(self.pool.most_filled.load(Relaxed))
    }

    /// Counts so many more cells as taking no memory, or fewer.
    pub fn count_vacant(self, cells: i64) {
        let vacant = self.pool.vacant.load(Relaxed).saturating_add_signed(cells);
        self.pool.vacant.store(vacant.min(self.objects()), Relaxed);
    }

    /// Counts the cells below `limit` as handed out. They must have memory.
    pub fn hand_out_to(self, limit: u64) {
        self.pool.used.fetch_max(limit.div_ceil(GROUP), SeqCst);
    }

    /// What the filled objects take where they are.
    pub fn bytes_in_use(self) -> u64 {
        self.bytes_of(self.filled())
    }

    /// What so many of its objects take, on average over its chunks.
    pub fn bytes_of(self, objects: u64) -> u64 {
        objects * self.pool.steps.load(Relaxed) / self.chunks().max(1)
    }

    pub fn has_new_group(self) -> bool {
        self.groups_used() < self.pool.committed.load(Relaxed)
    }

    /// Groups that have memory and have never been handed out, as far as the next multiple of `step`.
    pub fn take_new_groups(self, step: u64) -> Option<Range<u64>> {
        let committed = self.pool.committed.load(Acquire);
        let end = |used: u64| (used + 1).next_multiple_of(step).min(committed);
        let start = self.pool.used.fetch_update(AcqRel, Relaxed, |used| {
            (used < committed).then(|| end(used))
        });
        start.ok().map(|start| start..end(start))
    }
}

/// The sum of all pools' [`Handle::wide_bytes`], without the blocks that are as they would be natively.
pub fn pooled_bytes() -> u64 {
    let counts = |pool: &Handle| !pool.has_blocks() || pool.generation().is_some();
    all().filter(counts).map(Handle::wide_bytes).sum()
}

#[cfg(test)]
pub mod fixture {
    use std::sync::{LazyLock, Mutex, MutexGuard};

    use super::*;

    /// Addresses that are in windows from the start.
    pub const WINDOWS: [u64; 2] = [0x7f12_3456_7000, 0x5555_0000_0000];

    /// One that no test's pool has.
    pub const PALETTE: u8 = 127;

    /// Enough that many are not in their first place.
    pub fn palette_values() -> impl Iterator<Item = u64> {
        (0..64).flat_map(|bit| [1 << bit, (1u64 << bit).wrapping_neg()])
    }

    /// Pools have fixed addresses, so a process has one store, which stands in for the lock too.
    pub fn store() -> MutexGuard<'static, Store> {
        static STORE: LazyLock<Mutex<Store>> = LazyLock::new(|| {
            map_table().expect("the table's place is free");
            let mut store = Store::new(3, false);
            for address in WINDOWS {
                store.windows.cover(address).expect("a window is free");
            }
            assert!(palette_values().all(|it| codec::add_to_palette(PALETTE, it)));
            Mutex::new(store)
        });
        STORE
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// A pool that has memory for `groups` groups.
    pub fn pool(store: &mut Store, size: usize, groups: u64) -> Handle {
        let pool = get(store.new_pool(size).expect("a number is free"));
        store.commit(pool, groups * GROUP).expect("there is memory");
        pool
    }

    pub fn place_of(pool: Handle, index: u64) -> u64 {
        pool.home().place().of(index)
    }

    /// Brings every chunk to the current view, with these objects of each group `live`.
    pub fn convert_all(store: &mut Store, pool: Handle, live: u64) {
        for chunk in 0..pool.chunks() {
            if !store.home(pool, chunk).is(pool.home()) {
                assert!(
                    store
                        .convert(chunk..chunk + 1, pool.home(), |_| live)
                        .is_ok()
                );
            }
        }
    }
}

#[cfg(test)]
mod tests;
