//! Which pool an allocation goes to, by its return address and size.
//!
//! A table that threads read without the lock remembers each answer. For a call inside a wrapper
//! it says how far up the stack the next return address is, and the lookup goes on from there.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU16, AtomicU64};

use analysis::layout::{MAX_OBJECT_BYTES, stride_of};
use analysis::reason::Reason;
use analysis::site::Site;
use emitter::PoolId;
use emitter::descriptors::MAX_POOLS;
use rustc_hash::FxHashMap;

use super::Frame;
use crate::code::modules;
use crate::engine::{self, Engine, POOLING, THREADED};
use crate::{pool, stress};

const MAX_WRAPPERS: usize = 6;
/// A frame larger than this is no wrapper's.
const MAX_FRAME_BYTES: u64 = 4096;
/// A pool costs a page or two, so beyond these a site has to earn its own: the pools in all, and
/// the sizes at one site.
const FREE_POOLS: usize = 256;
const FREE_SIZES: usize = 2;
/// Enough objects for their links to show, and few enough to be rare outliers after a merge.
const YOUTH: u16 = 4;
/// What a site earns a pool with.
const PROBATION_BYTES: usize = 16 << 10;
/// The last pools are kept for the shared ones, one for each stride.
const OWN_POOLS: usize = MAX_POOLS - MAX_OBJECT_BYTES / 16;

/// The values of [`Entry::kind`], and what [`Entry::data`] then is.
mod kind {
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
}

#[derive(Default)]
struct Entry {
    key: AtomicU64,
    kind: AtomicU16,
    pool: AtomicU16,
    data: AtomicU16,
    /// For a wrapper, where the entry of its last caller is.
    likely: AtomicU16,
}

/// Open addressing, at most half full. A full one is replaced, and never freed.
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
            likely: AtomicU16::new(0),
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

const SIZE_BITS: u32 = 11;
const MIX: u64 = 0x9e37_79b9_7f4a_7c15;

/// The size keeps its own bits, so keys that collide at worst share a pool of the right size.
#[inline(always)]
fn first_key(return_address: u64, size: usize) -> u64 {
    return_address << SIZE_BITS | size as u64
}

#[inline(always)]
fn next_key(key: u64, return_address: u64) -> u64 {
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

#[inline(always)]
fn return_address(stack: u64) -> u64 {
    // SAFETY: the allocator's own frame, or one that the unwind tables lead to from it.
    unsafe { *(stack as *const u64) }
}

#[inline(always)]
fn lookup(size: usize, frame: Frame) -> Option<(&'static Entry, u16)> {
    let (table, mut stack) = (table(), frame.stack);
    let mut key = first_key(return_address(stack), size);
    loop {
        let entry = table.place(key).ok()?;
        match entry.kind.load(Acquire) {
            kind::WRAPPER => stack += u64::from(entry.data.load(Relaxed)),
            kind => return Some((entry, kind)),
        }
        key = next_key(key, return_address(stack));
    }
}

/// Like [`known`], for a site whose keys are all in their best places. That needs few registers.
///
/// Each step through a wrapper tries its last caller first. The hashes then only decide branches,
/// and the new object's address does not wait for them.
#[inline(always)]
pub fn known_at_once(size: usize, frame: Frame) -> Option<PoolId> {
    let (table, mut stack) = (table(), frame.stack);
    let mut key = first_key(return_address(stack), size);
    let find = |position, key| Some(table.at(position)).filter(|it| it.key.load(Acquire) == key);
    let mut entry = find(best_position(key), key)?;
    loop {
        match entry.kind.load(Acquire) {
            kind::POOL => return Some(entry.pool.load(Relaxed)),
            kind::WRAPPER => stack += u64::from(entry.data.load(Relaxed)),
            _ => return None,
        }
        key = next_key(key, return_address(stack));
        entry = find(entry.likely.load(Relaxed).into(), key).or_else(|| {
            // Threads would pass the entry's cache line back and forth.
            if !THREADED.load(Relaxed) {
                entry.likely.store(best_position(key) as u16, Relaxed);
            }
            find(best_position(key), key)
        })?;
    }
}

#[inline(always)]
pub fn known(size: usize, frame: Frame) -> Option<PoolId> {
    lookup(size, frame)
        .filter(|&(_, kind)| kind == kind::POOL)
        .map(|(entry, _)| entry.pool.load(Relaxed))
}

/// The size and the pool of the one of `keys` with the most objects. A stressed site counts only
/// if `stressed` does, since code that allocates in line gives the stress no moments.
pub fn busiest(keys: &[u64], stressed: bool) -> Option<(usize, PoolId)> {
    let site = |&key: &u64| {
        let entry = table().place(key).ok()?;
        let kind = entry.kind.load(Relaxed);
        (kind == kind::POOL || stressed && kind == kind::STRESS)
            .then(|| (key as usize % (1 << SIZE_BITS), entry.pool.load(Relaxed)))
    };
    (keys.iter().filter_map(site)).max_by_key(|site| pool::get(site.1).peak_objects(0))
}

/// Everything that [`known`] leaves.
#[inline(never)]
pub fn resolve(size: usize, frame: Frame) -> Option<PoolId> {
    if !POOLING.load(Relaxed) {
        return super::leftovers::of_size(size);
    }
    let found = lookup(size, frame).filter(|&(entry, kind)| {
        let left = entry.data.load(Relaxed).saturating_sub(1);
        entry.data.store(left, Relaxed);
        !matches!(kind, kind::PROBATION | kind::YOUNG) || left > 0
    });
    let entry = found
        .map(|found| found.0)
        .or_else(|| engine::locked(|engine| engine.classify(size, frame)))?;
    let pool = entry.pool.load(Relaxed);
    match entry.kind.load(Relaxed) {
        kind::LOADER => {
            // The loader allocates for every library that it opens.
            modules::suspect_change();
            return None;
        }
        kind::STRESS => stress::moment(Some(pool)),
        _ => {}
    }
    Some(pool)
}

#[derive(Default)]
pub struct Sites {
    entries_used: usize,
    /// Each site's sizes, with their pools once they have their own.
    sizes: FxHashMap<Site, Vec<(usize, Option<PoolId>)>>,
    shared: FxHashMap<usize, PoolId>,
    /// For a return address, the size of its frame and whether it is in a wrapper.
    frames: FxHashMap<u64, Option<(u64, bool)>>,
}

impl Sites {
    fn insert(&mut self, key: u64, kind: u16, pool: PoolId, data: u16) -> &'static Entry {
        let fill = |entry: &Entry, key: u64, kind: u16, pool: PoolId, data: u16| {
            entry.pool.store(pool, Relaxed);
            entry.data.store(data, Relaxed);
            entry.kind.store(kind, Release);
            entry.key.store(key, Release);
        };
        let old = table().entries;
        if 4 * (self.entries_used + 1) > old.len() {
            let new = Table {
                entries: Vec::leak(
                    (0..(4 * old.len()).max(1024))
                        .map(|_| Entry::default())
                        .collect(),
                ),
            };
            for entry in old {
                if let Err(unused) = new.place(entry.key.load(Relaxed)) {
                    fill(
                        unused,
                        entry.key.load(Relaxed),
                        entry.kind.load(Relaxed),
                        entry.pool.load(Relaxed),
                        entry.data.load(Relaxed),
                    );
                }
            }
            TABLE.store(Box::leak(Box::new(new)), Release);
        }
        let entry = table().place(key).unwrap_or_else(|unused| {
            self.entries_used += 1;
            unused
        });
        fill(entry, key, kind, pool, data);
        entry
    }

    pub fn forget(&mut self) {
        self.entries_used = 0;
        TABLE.store((&raw const EMPTY).cast_mut(), Release);
    }

    /// Sends what went to pool `from` to `into`.
    pub fn redirect(&mut self, from: PoolId, into: PoolId) {
        for entry in table()
            .entries
            .iter()
            .filter(|entry| entry.pool.load(Relaxed) == from)
        {
            entry.pool.store(into, Relaxed);
        }
        for (_, pool) in self
            .sizes
            .values_mut()
            .flatten()
            .filter(|size| size.1 == Some(from))
        {
            *pool = Some(into);
        }
    }
}

/// Sizes that may share a pool have one class. A structure with a pointer has a multiple of 8
/// bytes, so the sizes between are kept apart from it.
pub fn size_class(size: usize) -> usize {
    size.next_multiple_of(8) - usize::from(!size.is_multiple_of(8))
}

/// One return address of the calls that have led to an allocation.
struct Call {
    frame: Frame,
    site: Site,
}

impl Engine {
    /// Decides on a site at its first allocation, and again at the end of its probation.
    fn classify(&mut self, size: usize, frame: Frame) -> Option<&'static Entry> {
        POOLING.load(Relaxed).then_some(())?;
        // Where the loader's calls do not announce the first thread, its `clone` has to.
        if super::underneath::IS_WRAPPED.load(Relaxed) && !self.watch() {
            return None;
        }
        let object_bytes = size.next_multiple_of(8);
        let mut key = first_key(return_address(frame.stack), size);
        match self.code.module_at(return_address(frame.stack)) {
            Ok(Some(module)) if module.is_loader => {
                return Some(self.sites.insert(key, kind::LOADER, 0, 0));
            }
            Ok(_) => {}
            Err(reason) => {
                self.withdraw(reason);
                return None;
            }
        }
        let (calls, wrappers) = self.calls(frame);
        let path: Vec<Site> = calls.iter().map(|call| call.site.clone()).collect();
        let (depth, site, planned) =
            self.plan
                .find(&path, size)
                .unwrap_or((wrappers + 1, wrappers, None));
        for pair in calls.windows(2).take(depth - 1) {
            self.sites.insert(
                key,
                kind::WRAPPER,
                0,
                (pair[1].frame.stack - pair[0].frame.stack) as u16,
            );
            key = next_key(key, return_address(pair[1].frame.stack));
        }
        if let Some(call) = calls.get(depth - 1).filter(|_| depth <= 2) {
            let address = return_address(call.frame.stack);
            let keys = self.code.allocations.entry(address).or_default();
            if !keys.contains(&key) {
                keys.push(key);
            }
        }
        let before = table()
            .place(key)
            .ok()
            .map(|entry| entry.kind.load(Relaxed));
        let served = before == Some(kind::PROBATION);
        if before == Some(kind::YOUNG) {
            self.review_size(object_bytes);
        }
        let planned = planned.and_then(|position| self.planned_pool(position));
        if let Some(sites) = planned.map(|pool| &mut self.pools[usize::from(pool)].sites)
            && !sites.contains(&path[site])
        {
            sites.push(path[site].clone());
        }
        let (kind, pool) = match planned.or_else(|| self.own_pool(path.get(..=site)?, size, served))
        {
            Some(pool) if self.stress.is_some() => (kind::STRESS, pool),
            Some(pool) if before != Some(kind::YOUNG) && size == object_bytes => {
                return Some(self.sites.insert(key, kind::YOUNG, pool, YOUTH));
            }
            Some(pool) => (kind::POOL, pool),
            None => (
                if served { kind::POOL } else { kind::PROBATION },
                self.shared_pool(object_bytes)?,
            ),
        };
        Some(self.sites.insert(
            key,
            kind,
            pool,
            (PROBATION_BYTES / object_bytes / if size == object_bytes { 1 } else { 7 }) as u16,
        ))
    }

    /// The calls from the allocator's outwards, as far as could matter, and how many of the first
    /// are inside wrappers.
    fn calls(&mut self, mut frame: Frame) -> (Vec<Call>, usize) {
        let (mut calls, mut wrappers) = (Vec::new(), 0);
        let beyond = if self.plan.is_empty() {
            0
        } else {
            analysis::plan::MAX_PATH
        };
        while let Ok(Some(module)) = self.code.module_at(return_address(frame.stack)) {
            calls.push(Call {
                frame,
                site: module.site(return_address(frame.stack)),
            });
            let Some((caller, is_wrapper)) = self.caller(frame) else {
                break;
            };
            wrappers +=
                usize::from(is_wrapper && wrappers + 1 == calls.len() && wrappers < MAX_WRAPPERS);
            if calls.len() > wrappers + beyond {
                break;
            }
            frame = caller;
        }
        let wrappers = wrappers.min(calls.len().saturating_sub(1));
        (calls, wrappers)
    }

    /// The next frame, if the table can step to it, and whether `frame` returns into a wrapper.
    fn caller(&mut self, frame: Frame) -> Option<(Frame, bool)> {
        let address = return_address(frame.stack);
        let module = self.code.modules.at(address)?;
        let caller = module
            .unwind(address, frame.stack, frame.frame)
            .map(|(stack, frame)| Frame { stack, frame })?;
        let distance = Some(caller.stack.wrapping_sub(frame.stack))
            .filter(|distance| (8..MAX_FRAME_BYTES).contains(distance));
        let known = self.sites.frames.entry(address).or_insert_with(|| {
            let function = module
                .function_at(address - 1)
                .filter(|function| function.contains(&address))?;
            Some((
                distance?,
                analysis::wrapper::is_wrapper(
                    &self.code.original(function.clone()),
                    (address - function.start) as usize,
                ),
            ))
        });
        // A frame whose size varies has no fixed step.
        *known = known.filter(|known| Some(known.0) == distance);
        known.map(|(_, is_wrapper)| (caller, is_wrapper))
    }

    pub fn has_room_for_pool(&self) -> bool {
        self.pools.len() < OWN_POOLS
    }

    /// `path` runs from the call to the allocator, through its wrappers, to the site.
    fn own_pool(&mut self, path: &[Site], size: usize, earned: bool) -> Option<PoolId> {
        let class = size_class(size);
        let site = path.last()?;
        let excluded = path.iter().any(|site| self.config.exclude.contains(site));
        let sizes = self.sites.sizes.entry(site.clone()).or_default();
        let position = sizes
            .iter()
            .position(|size| size.0 == class)
            .unwrap_or_else(|| {
                sizes.push((class, None));
                sizes.len() - 1
            });
        let mut sizes = sizes.clone();
        let free = position < FREE_SIZES && self.pools.len() < FREE_POOLS;
        if sizes[position].1.is_none() && (free || earned) && self.has_room_for_pool() {
            sizes[position].1 = self.new_pool(size);
            let state = self.pools.last_mut()?;
            state.sites.push(site.clone());
            state.stays_wide = excluded.then_some(Reason::Excluded);
        }
        for pool in sizes.iter().filter_map(|size| size.1) {
            self.pools[usize::from(pool)].variable_size |= sizes.len() > 1;
        }
        let pool = sizes[position].1;
        self.sites.sizes.insert(site.clone(), sizes);
        pool
    }

    fn shared_pool(&mut self, object_bytes: usize) -> Option<PoolId> {
        let stride = stride_of(object_bytes);
        if !self.sites.shared.contains_key(&stride) {
            let pool = self.new_pool(stride)?;
            self.pools[usize::from(pool)].stays_wide = Some(Reason::Shared);
            self.sites.shared.insert(pool::get(pool).stride(), pool);
        }
        self.sites.shared.get(&stride).copied()
    }
}
