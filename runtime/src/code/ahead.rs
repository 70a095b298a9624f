//! Adopts the regions that a rewritten file holds, in place of emitting them.
//!
//! A region is adopted when its entry needs code and all that it was emitted for is true: its
//! generations are current, the program has threads or not, no instruction that it leaves for is
//! patched, and no fault has shown an access that it does not know. From then on it is like any
//! other region, except that it is adopted again after being retired, if all that still holds.

use std::hash::Hasher;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::Layout;
use emitter::{PoolId, Program, Region};
use rustc_hash::{FxHashSet, FxHasher};
use serde::{Deserialize, Serialize};

use super::{Code, text};
use crate::engine::{Engine, THREADED};
use crate::{pool, standalone, thread};

/// Every region of a file. Addresses are link-time ones, and each list is sorted.
#[derive(Default, Serialize, Deserialize)]
pub struct Catalogue<'a> {
    /// An entry's original address, and the position of a region that has it.
    pub entries: Vec<(u64, usize)>,
    #[serde(borrow)]
    pub regions: Vec<Listed<'a>>,
    /// The accesses that the regions know: an instruction, a pool and an offset.
    pub accesses: Vec<(u64, PoolId, u16)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Listed<'a> {
    /// Where its two parts start.
    pub hot: u64,
    pub cold: u64,
    pub generations: Vec<(PoolId, u32)>,
    /// A [`Stored`], which is not decoded unless those generations can be had.
    pub stored: &'a [u8],
}

#[derive(Serialize, Deserialize)]
pub struct Stored {
    /// Without its code. Offsets count from the hot part, wherever the rest has gone.
    pub region: Region,
    pub entries: Vec<u64>,
    pub threaded: bool,
    /// The instructions that it takes to be as the program has them.
    pub unpatched: Vec<u64>,
    /// The code that was read, and their [`digest`].
    pub read: Vec<Range<u64>>,
    pub digest: u64,
    pub relocations: Vec<(usize, Relocation)>,
}

/// A number in a region's code that is known only at run time.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Relocation {
    /// One of the program's addresses, and its two halves.
    Address(u64),
    Low(u64),
    High(u64),
    /// A place in the scratch area.
    Scratch(i32),
}

impl Relocation {
    pub fn bytes(self, bias: u64, scratch: i32) -> Vec<u8> {
        let live = |address: u64| address.wrapping_add(bias).to_le_bytes();
        match self {
            Self::Address(address) => live(address).to_vec(),
            Self::Low(address) => live(address)[..4].to_vec(),
            Self::High(address) => live(address)[4..].to_vec(),
            Self::Scratch(offset) => scratch.wrapping_add(offset).to_le_bytes().to_vec(),
        }
    }
}

/// Tells whether code is as the file had it, which text relocations or the program may have changed.
pub fn digest(program: &dyn Program, ranges: &[Range<u64>], bias: u64) -> u64 {
    let mut hasher = FxHasher::default();
    for address in ranges.iter().flat_map(|it| it.clone().step_by(15)) {
        let mut bytes = [0; 15];
        program.code(bias + address, &mut bytes);
        hasher.write(&bytes);
    }
    hasher.finish()
}

/// Each takes a pool's number from the start, and most numbers should be left for other sites.
pub const RESERVED_POOLS: usize = 128;

/// The generation that is reserved for one of the alternatives to a pool's planned layout.
pub fn generation_number(pool: PoolId, alternative: usize, threaded: bool) -> u32 {
    2 * (usize::from(pool) * pool::MAX_ALTERNATIVES + alternative) as u32 + u32::from(threaded)
}

#[derive(Default)]
pub struct Ahead {
    catalogue: Option<Catalogue<'static>>,
    /// The reserved generations that have been used.
    used: Vec<u32>,
    /// Pools that a region needed, and that could not take their planned layout.
    refused: Vec<PoolId>,
    /// Instructions whose facts are foreseen, and that have not faulted.
    pub(super) guessed: FxHashSet<u64>,
}

impl Ahead {
    /// The start of the region whose cold part holds `address`, or else `address` itself.
    pub(super) fn hot_part(&self, address: u64) -> u64 {
        let find = || {
            let bias = standalone::program()?.bias;
            let regions = &self.catalogue.as_ref()?.regions;
            let after = regions.partition_point(|region| bias + region.cold <= address);
            Some(bias + regions[..after].last()?.hot).filter(|_| standalone::holds_code(address))
        };
        find().unwrap_or(address)
    }
}

impl Code {
    fn catalogue(&mut self) -> Option<&Catalogue<'static>> {
        let bundle = &standalone::program()?.bundle;
        let decode = || postcard::from_bytes(bundle.catalogue).unwrap_or_default();
        Some(self.ahead.catalogue.get_or_insert_with(decode))
    }

    pub fn has_code_for(&mut self, pool: PoolId, alternative: usize) -> bool {
        let generation = (
            pool,
            generation_number(pool, alternative, THREADED.load(Relaxed)),
        );
        let mut regions = self.catalogue().into_iter().flat_map(|it| &it.regions);
        regions.any(|region| region.generations.contains(&generation))
    }

    /// Whether the program's code is as `stored` assumed, and does nothing that it does not expect.
    fn agrees_with(&self, stored: &Stored, bias: u64) -> bool {
        let known = self.ahead.catalogue.as_ref().map(|it| &it.accesses);
        let is_foreseen = |&address: &u64| {
            let fact = (self.facts.get(&(bias + address)))
                .filter(|_| !self.ahead.guessed.contains(&(bias + address)));
            (fact.into_iter().flat_map(|fact| fact.accesses()))
                .filter(|&(id, _)| pool::get(id).generation().is_some())
                .flat_map(|(id, offsets)| offsets.iter().map(move |&offset| (address, id, offset)))
                .all(|access| known.is_some_and(|known| known.binary_search(&access).is_ok()))
        };
        stored.threaded == THREADED.load(Relaxed)
            && !(stored.unpatched.iter()).any(|address| self.patches.contains(bias + address))
            && stored.region.addresses.iter().all(is_foreseen)
            && digest(self, &stored.read, bias) == stored.digest
    }

    fn adopt_at(&mut self, origin: u64, mut stored: Stored, bias: u64) -> Option<()> {
        if !self.regions.contains_key(&origin) {
            let scratch = thread::scratch_offset() as i32;
            text::with_writable(standalone::program()?.code(), || {
                for &(offset, relocation) in &stored.relocations {
                    let bytes = relocation.bytes(bias, scratch);
                    let place = (origin as usize + offset) as *mut u8;
                    // SAFETY: it is writable now, and nothing has run in this region yet.
                    unsafe { place.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
                }
            })?;
            text::synchronise();
        }
        let addresses = stored.region.addresses.iter_mut();
        (addresses.chain(&mut stored.entries)).for_each(|address| *address += bias);
        self.current.retain(|&other| other != origin);
        self.regions.remove(&origin);
        self.install(origin, stored.region, stored.entries)
            .map(drop)
    }
}

impl Engine {
    /// Gives a rewritten file's pools and first generations the numbers that its code uses.
    pub fn reserve_planned(&mut self) {
        let Some(program) = standalone::program() else {
            return;
        };
        let (code, pools) = (program.code(), self.plan.len().min(RESERVED_POOLS));
        self.code.arenas.insert(code.start, code.end..code.end);
        (0..pools).for_each(|position| _ = self.planned_pool(position));
        self.space
            .reserve_generations(generation_number(pools as PoolId, 0, false));
    }

    /// The reserved number for a new generation of `id`, if there is one for its layout.
    pub fn reserved_generation(&mut self, id: PoolId, layout: &Layout) -> Option<u32> {
        standalone::program().filter(|_| usize::from(id) < RESERVED_POOLS)?;
        let is_same = |fields: &Vec<_>| {
            Layout::new(layout.stride(), fields, pool::packing()).is_ok_and(|it| it == *layout)
        };
        let planned = &self.planned_layout(id)?.fields;
        let alternative = pool::alternatives(planned).iter().position(is_same)?;
        let number = generation_number(id, alternative, THREADED.load(Relaxed));
        let used = &mut self.code.ahead.used;
        (!used.contains(&number)).then(|| used.push(number))?;
        Some(number)
    }

    /// Makes a stored region the current code for `address`, if one is right for it.
    pub(super) fn adopt(&mut self, address: u64) -> Option<()> {
        let bias = standalone::program()?.bias;
        let (catalogue, wanted) = (self.code.catalogue()?, address.wrapping_sub(bias));
        let first = catalogue.entries.partition_point(|entry| entry.0 < wanted);
        let candidates: Vec<_> = (catalogue.entries[first..].iter())
            .take_while(|entry| entry.0 == wanted)
            .map(|entry| catalogue.regions[entry.1].clone())
            .collect();
        candidates.into_iter().find_map(|listed| {
            self.may_be_had(&listed.generations).then_some(())?;
            let stored: Stored = postcard::from_bytes(listed.stored).ok()?;
            (self.code.agrees_with(&stored, bias) && self.bring_about(&listed.generations))
                .then(|| self.code.adopt_at(bias + listed.hot, stored, bias))?
        })
    }

    /// Whether one of `generations` is current, and the others are too or have pools that are wide.
    fn may_be_had(&self, generations: &[(PoolId, u32)]) -> bool {
        let may_come = |&(id, _): &(PoolId, u32)| {
            pool::get(id).generation().is_none() && !self.code.ahead.refused.contains(&id)
        };
        generations.iter().any(is_current)
            && generations.iter().all(|it| is_current(it) || may_come(it))
    }

    /// Compresses the other pools that a region works on, without waiting for their thresholds.
    /// Says whether `generations` are current then.
    fn bring_about(&mut self, generations: &[(PoolId, u32)]) -> bool {
        for generation in generations.iter().filter(|it| !is_current(it)) {
            self.compress_as_planned(generation.0);
            if !is_current(generation) {
                self.code.ahead.refused.push(generation.0);
                return false;
            }
        }
        generations.iter().all(is_current)
    }
}

fn is_current(&(id, number): &(PoolId, u32)) -> bool {
    (pool::get(id).generation()).is_some_and(|generation| generation.number == number)
}
