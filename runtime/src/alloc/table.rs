//! Remembers each site's pool, for threads to read without the lock.
//!
//! A key is a return address and a size. For a call inside a wrapper, its entry says how far up the
//! stack the next return address is, and the lookup goes on from there.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU16, AtomicU64, AtomicUsize};

use emitter::PoolId;

use crate::store;

/// An allocator's stack and frame pointers as it is entered, or those of a call that has led to it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Frame {
    pub(super) stack: u64,
    pub(super) frame: u64,
}

/// # Safety
/// `stack` must be a [`Frame`]'s, or lie where its entry says that the next one does.
#[inline(always)]
unsafe fn return_address(stack: u64) -> u64 {
    // SAFETY: the caller's.
    unsafe { *(stack as *const u64) }
}

impl Frame {
    #[inline(always)]
    pub fn return_address(self) -> u64 {
        // SAFETY: only an allocator's entry and the unwind tables make frames, and no call keeps one.
        unsafe { return_address(self.stack) }
    }
}

/// The values of [`Entry::kind`], and what [`Entry::data`] then is.
pub mod kind {
    pub const POOL: u16 = 0;
    /// The distance to the next return address.
    pub const WRAPPER: u16 = 1;
    /// The allocations that are left before the site gets its own pool.
    pub const PROBATION: u16 = 2;
    pub const STRESS: u16 = 3;
    /// The loader's blocks are never pooled.
    pub const LOADER: u16 = 4;
    /// The allocations that are left before its pool is first reviewed for merging.
    pub const YOUNG: u16 = 5;
    /// Its blocks are better off with the allocator underneath.
    pub const UNDERNEATH: u16 = 6;
    /// Its blocks are cut into the pool's cells.
    pub const BLOCKS: u16 = 7;
    /// No plan has its blocks, so some of them are noted until it can be judged.
    pub const NOTED: u16 = 8;
}

#[derive(Default)]
#[repr(C)]
pub struct Entry {
    key: AtomicU64,
    kind: AtomicU16,
    pool: AtomicU16,
    data: AtomicU16,
}

/// Open addressing, at most a quarter full. A full one is replaced, and never freed.
struct Table {
    entries: &'static [Entry],
}

static EMPTY: Table = Table {
    entries: {
        static UNUSED: Entry = Entry {
            key: AtomicU64::new(0),
            kind: AtomicU16::new(0),
            pool: AtomicU16::new(0),
            data: AtomicU16::new(0),
        };
        std::slice::from_ref(&UNUSED)
    },
};
static TABLE: AtomicPtr<Table> = AtomicPtr::new((&raw const EMPTY).cast_mut());

#[inline(always)]
fn table() -> &'static Table {
    // SAFETY: tables are never freed.
    unsafe { &*TABLE.load(Acquire) }
}

static USED: AtomicUsize = AtomicUsize::new(0);

/// The call in the wrapper that most sites go through, such as `operator new`: its return address, above 16 bits of
/// distance. A comparison with this is predicted, where its entry for each size would be a cache miss to wait for.
static USUAL_WRAPPER: AtomicU64 = AtomicU64::new(0);
/// Its lead over the others, in a majority vote.
static VOTES: AtomicUsize = AtomicUsize::new(0);

const SIZE_BITS: u32 = 11;
/// A key has room for so many sizes. Those that no object has stand for blocks.
pub const CLASSES: usize = 1 << SIZE_BITS;
const MIX: u64 = 0x9e37_79b9_7f4a_7c15;

/// The size keeps its own bits, so keys that collide at worst share a pool of the right size.
#[inline(always)]
pub fn first_key(return_address: u64, size: usize) -> u64 {
    return_address << SIZE_BITS | size as u64
}

pub fn size_of_key(key: u64) -> usize {
    key as usize % CLASSES
}

#[inline(always)]
pub fn next_key(key: u64, return_address: u64) -> u64 {
    key ^ (key.wrapping_mul(MIX) ^ return_address) << SIZE_BITS
}

#[inline(always)]
fn best_position(key: u64) -> usize {
    (key.wrapping_mul(MIX) >> 40) as usize
}

impl Table {
    #[inline(always)]
    fn at(&self, position: usize) -> &'static Entry {
        // SAFETY: the length is a power of two.
        unsafe {
            self.entries
                .get_unchecked(position & (self.entries.len() - 1))
        }
    }

    /// The entry for `key`, or the unused one where it would go.
    #[inline(always)]
    fn place(&self, key: u64) -> Result<&'static Entry, &'static Entry> {
        let mut position = best_position(key);
        loop {
            let entry = self.at(position);
            match entry.key.load(Acquire) {
                found if found == key => return Ok(entry),
                0 => return Err(entry),
                _ => position += 1,
            }
        }
    }
}

impl Entry {
    pub fn answer(&self) -> (u16, PoolId) {
        (self.kind.load(Relaxed), self.pool.load(Relaxed))
    }

    /// Counts an allocation, and says whether its site is due to be classified again.
    pub fn is_due(&self) -> bool {
        let left = self.data.load(Relaxed).saturating_sub(1);
        self.data.store(left, Relaxed);
        matches!(self.answer().0, kind::PROBATION | kind::YOUNG) && left == 0
    }

    fn fill(&self, key: u64, (kind, pool): (u16, PoolId), data: u16) {
        self.pool.store(pool, Relaxed);
        self.data.store(data, Relaxed);
        self.kind.store(kind, Release);
        self.key.store(key, Release);
    }
}

#[inline(always)]
pub fn lookup(size: usize, frame: Frame) -> Option<&'static Entry> {
    let (table, mut stack) = (table(), frame.stack);
    let mut key = first_key(frame.return_address(), size);
    loop {
        let entry = table.place(key).ok()?;
        if entry.kind.load(Acquire) != kind::WRAPPER {
            return Some(entry);
        }
        stack += u64::from(entry.data.load(Relaxed));
        // SAFETY: the entry says so.
        key = next_key(key, unsafe { return_address(stack) });
    }
}

/// The pool of a settled site. This is the first half of every `malloc`, so it is one loop that needs few registers.
#[inline(always)]
pub fn known_at_once(size: usize, frame: Frame) -> Option<PoolId> {
    let (table, mut stack) = (table(), frame.stack);
    let mut key = first_key(frame.return_address(), size);
    let usual = USUAL_WRAPPER.load(Relaxed);
    if usual >> 16 == frame.return_address() {
        stack += u64::from(usual as u16);
        // SAFETY: this call's entries say so.
        key = next_key(key, unsafe { return_address(stack) });
    }
    loop {
        let mut entry = table.at(best_position(key));
        if entry.key.load(Acquire) != key {
            std::hint::cold_path();
            entry = table.at(best_position(key) + 1);
            if entry.key.load(Acquire) != key {
                return None;
            }
        }
        match entry.kind.load(Acquire) {
            kind::POOL => return Some(entry.pool.load(Relaxed)),
            kind::WRAPPER => stack += u64::from(entry.data.load(Relaxed)),
            _ => return None,
        }
        // SAFETY: the entry says so.
        key = next_key(key, unsafe { return_address(stack) });
    }
}

/// The size and the pool of the one of `keys` with the most objects. A stressed site counts in every
/// other `region`, since code that allocates in line gives the stress no moments.
pub fn busiest(keys: &[u64], region: u64) -> Option<(usize, PoolId)> {
    let site = |&key: &u64| {
        let (kind, pool) = table().place(key).ok()?.answer();
        (kind == kind::POOL || kind == kind::STRESS && region.is_multiple_of(2))
            .then_some((size_of_key(key), pool))
    };
    (keys.iter().filter_map(site)).max_by_key(|site| store::get(site.1).objects())
}

pub fn kind_of(key: u64) -> Option<u16> {
    Some(table().place(key).ok()?.answer().0)
}

/// Here and below, only the lock's holder may.
pub fn insert(key: u64, answer: (u16, PoolId), data: u16) -> (u16, PoolId) {
    let old = table().entries;
    if 4 * (USED.load(Relaxed) + 1) > old.len() {
        let entries = Vec::leak(
            (0..(4 * old.len()).max(1024))
                .map(|_| Entry::default())
                .collect(),
        );
        let new = Table { entries };
        for entry in old {
            let key = entry.key.load(Relaxed);
            _ = new
                .place(key)
                .map_err(|unused| unused.fill(key, entry.answer(), entry.data.load(Relaxed)));
        }
        TABLE.store(Box::leak(Box::new(new)), Release);
    }
    let entry = table()
        .place(key)
        .inspect_err(|_| _ = USED.fetch_add(1, Relaxed));
    entry
        .unwrap_or_else(|unused| unused)
        .fill(key, answer, data);
    answer
}

/// A site has been found behind the wrapper whose call of the allocator has `frame`.
pub fn vote_for_wrapper(frame: Frame, distance: u16) {
    let wrapper = frame.return_address() << 16 | u64::from(distance);
    if VOTES.load(Relaxed) == 0 {
        USUAL_WRAPPER.store(wrapper, Relaxed);
    }
    match USUAL_WRAPPER.load(Relaxed) == wrapper {
        true => VOTES.fetch_add(1, Relaxed),
        false => VOTES.fetch_sub(1, Relaxed),
    };
}

pub fn forget() {
    USUAL_WRAPPER.store(0, Relaxed);
    VOTES.store(0, Relaxed);
    USED.store(0, Relaxed);
    TABLE.store((&raw const EMPTY).cast_mut(), Release);
}

fn entries(keys: &[u64]) -> impl Iterator<Item = &'static Entry> {
    keys.iter().filter_map(|&key| table().place(key).ok())
}

/// `pool` must have the keys' stride, and room for their sizes. Says whether any went elsewhere before.
pub fn send_to(keys: &[u64], pool: PoolId) -> bool {
    let moved = entries(keys).filter(|entry| entry.pool.swap(pool, Relaxed) != pool);
    moved.count() > 0
}

pub fn send_underneath(keys: &[u64]) {
    entries(keys).for_each(|entry| entry.kind.store(kind::UNDERNEATH, Release));
}
