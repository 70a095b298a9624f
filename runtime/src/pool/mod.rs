//! Pools: objects of one size, without headers, in one of two views.
//!
//! Each pool owns a slot of the arena, a stretch of address space that the kernel never picks by
//! itself. Only what is in use is mapped: a hidden or retired view is not, and the runtime lets
//! nothing else be mapped there.
//!
//! A [`Pool`] is what threads use without the lock; a [`PoolState`] is the rest.

pub mod access;
mod codec;
mod drain;
mod groups;
mod growth;
mod merge;
mod planned;
mod policy;
mod sweep;
mod switch;
mod view;

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicPtr, AtomicU16, AtomicU64};

use analysis::layout::{Hints, Layout};
use analysis::reason::Reason;
use analysis::site::Site;
use emitter::PoolId;
use emitter::descriptors::{
    ARENA_START, MAX_POOLS, PoolDescriptor, SLOT_BITS, TABLE_ADDRESS, Table,
};

pub use codec::{Windows, decode_index};
pub use drain::is_draining;
pub use emitter::descriptors::GROUP;
pub use planned::{MAX_ALTERNATIVES, alternatives, packing};
pub use sweep::is_sweep_due;
pub use view::View;

use crate::{room, sys};

pub const ARENA: Range<u64> = ARENA_START..ARENA_START + ((MAX_POOLS as u64) << SLOT_BITS);
/// Where records go. Each generation takes a part that is never used again.
pub const RECORDS: Range<u64> = 0x1800_0000_0000..0x2a00_0000_0000;
/// Where the groups are, and where an expansion fills the wide view.
pub const GROUPS: Range<u64> = 0x2c00_0000_0000..0x2c80_0000_0000;
const STAGING: Range<u64> = GROUPS.end..GROUPS.end + (1 << SLOT_BITS);

/// Whether a mapping of the program's there could end up where a hidden view is.
pub fn is_ours(range: Range<u64>) -> bool {
    [ARENA, RECORDS, GROUPS, STAGING, room::OWN, room::BALLAST]
        .iter()
        .any(|ours| range.start < ours.end && ours.start < range.end)
}

pub fn map_table() -> Option<u64> {
    sys::map_at(
        TABLE_ADDRESS as u64,
        size_of::<Table>() as u64,
        sys::READ_WRITE,
    )
}

#[inline(always)]
pub fn table() -> &'static Table {
    // SAFETY: mapped for ever before the first pool exists, and all zeros is a valid table.
    unsafe { &*(TABLE_ADDRESS as *const Table) }
}

/// One layout of one pool. Never freed, so that threads can use it without the lock.
pub struct Generation {
    pub number: u32,
    pub layout: Layout,
    /// Where record 0 would be.
    pub pool_base: u64,
    /// The indices that its part of [`RECORDS`] has room for.
    capacity: u64,
    /// For each word, the position of its first field.
    first_fields: Vec<u16>,
    /// A record of zeros is an object of zeros.
    keeps_zero: bool,
}

impl Generation {
    fn record(&self, index: u64) -> u64 {
        self.pool_base + index * self.layout.record_bytes() as u64
    }
}

/// Set in a pool's count of used groups once no more may be.
const CLOSED: u64 = 1 << 63;

#[repr(align(64))]
pub struct Pool {
    object_bytes: AtomicU16,
    stride: AtomicU16,
    /// Its address has reached the kernel.
    pinned: AtomicBool,
    /// Its groups have been looked over since the runtime retreated.
    drained: AtomicBool,
    /// Null while the pool is wide.
    generation: AtomicPtr<Generation>,
    /// The top of the stack of groups with free objects.
    partial: AtomicU64,
    /// Groups that have ever been handed out, with [`CLOSED`], and groups that have memory.
    used: AtomicU64,
    committed: AtomicU64,
    /// Groups that are wholly free and still have memory. An estimate once there are threads.
    emptied: AtomicI64,
    slow_accesses: AtomicU64,
}

static POOLS: [Pool; MAX_POOLS] = [const {
    Pool {
        object_bytes: AtomicU16::new(0),
        stride: AtomicU16::new(0),
        pinned: AtomicBool::new(false),
        drained: AtomicBool::new(false),
        generation: AtomicPtr::new(std::ptr::null_mut()),
        partial: AtomicU64::new(0),
        used: AtomicU64::new(0),
        committed: AtomicU64::new(0),
        emptied: AtomicI64::new(0),
        slow_accesses: AtomicU64::new(0),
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
pub fn all() -> impl Iterator<Item = Handle> {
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
    fn descriptor(self) -> &'static PoolDescriptor {
        &table().pools[usize::from(self.id) % MAX_POOLS]
    }

    #[inline(always)]
    pub fn base(self) -> u64 {
        self.descriptor().base.load(Relaxed)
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

    pub fn is_pinned(self) -> bool {
        self.pool.pinned.load(Acquire)
    }

    pub fn slow_accesses(self) -> u64 {
        self.pool.slow_accesses.load(Relaxed)
    }

    #[inline(always)]
    pub fn address(self, index: u64) -> u64 {
        self.base() + index * self.stride() as u64
    }

    /// The index of the object that starts at `address`.
    #[inline(always)]
    pub fn index_of(self, address: u64) -> Option<u64> {
        let descriptor = self.descriptor();
        let distance = address
            .wrapping_sub(self.base())
            .wrapping_mul(descriptor.inverse.load(Relaxed));
        let index = distance.rotate_right(self.stride().trailing_zeros());
        (index.wrapping_sub(1) < descriptor.reach.load(Relaxed)).then_some(index)
    }

    /// The index of the object that `address` is in, and the offset into it.
    #[inline]
    pub fn locate(self, address: u64) -> Option<(u64, usize)> {
        let (distance, stride) = (address.checked_sub(self.base())?, self.stride() as u64);
        Some((distance / stride, (distance % stride) as usize))
            .filter(|place| (1..self.limit()).contains(&place.0))
    }

    /// One more than the highest index that has memory.
    pub fn limit(self) -> u64 {
        self.pool.committed.load(Acquire) * GROUP
    }

    fn groups_used(self) -> u64 {
        self.pool.used.load(SeqCst) & !CLOSED
    }

    /// What the objects that have ever been handed out take in the wide view.
    pub fn wide_bytes(self) -> u64 {
        self.groups_used() * GROUP * self.stride() as u64
    }

    pub fn is_last_group(self, start: u64) -> bool {
        start + GROUP * self.stride() as u64 == self.base() + self.wide_bytes()
    }

    /// Free objects are reused before new ones are, so the peak is what has ever been used.
    pub fn peak_objects(self, never_used: u64) -> u64 {
        (self.groups_used() * GROUP).saturating_sub(1 + never_used)
    }
}

pub struct PoolState {
    /// What its first object asked for.
    pub size: usize,
    pub sites: Vec<Site>,
    /// Why it may not be compressed, if it may not.
    pub stays_wide: Option<Reason>,
    /// Its sites ask for blocks of several sizes.
    pub variable_size: bool,
    /// Its position in the plan.
    pub planned: Option<usize>,
    pub last_layout: Option<&'static Layout>,
    pub compressions: u32,
    pub expansions: u32,
    pub widenings: u32,
    /// Faults that emitted nothing.
    pub slow_faults: u64,
    /// The last instruction and epoch of a fault that changed nothing, and how often it recurred.
    pub fruitless: ([u64; 2], u32),
    /// The mapping of whichever view is current.
    view: View,
    words: Vec<Word>,
    /// The offsets at which threads move two words atomically.
    pairs: Vec<usize>,
}

/// What is known of one word of a pool's objects.
#[derive(Clone, Copy, Default)]
struct Word {
    hints: Hints,
    widenings: u8,
    /// Windows that it has spent on values that are no addresses.
    strays: u8,
}

/// The address space and table entries that are still to be had.
pub struct Space {
    next_records: u64,
    next_generation: u32,
    widenings: u64,
    windows: Windows,
    /// Shifts every pool, as ASLR would the heap.
    seed: u64,
}

impl Space {
    pub fn new() -> Self {
        let seed = sys::random();
        Self {
            next_records: RECORDS.start + (1 + (seed >> 48)) * sys::HUGE_PAGE,
            next_generation: 0,
            widenings: 0,
            windows: Windows::default(),
            seed,
        }
    }
}
