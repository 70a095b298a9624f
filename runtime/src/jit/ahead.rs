//! Adopts the regions that a rewritten file holds, in place of emitting them.
//!
//! A region is adopted when its entry needs code and all that it was emitted for is true: its
//! generations are current, the program has threads or not, no instruction that it leaves for is
//! patched, and no fault has shown an access, nor any trap a destination, that it does not know. From then on it is like any
//! other region, except that it is adopted again after being retired, if all that still holds.

use std::cell::OnceCell;
use std::hash::Hasher;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use emitter::{Destination, Destinations, PoolId, Program, Region, Relocation, Tier};
use rustc_hash::FxHasher;
use serde::{Deserialize, Serialize};

use super::{Declined, Fresh, Jit};
use crate::host::rewritten::{self, Rewritten};
use crate::host::thread;
use crate::os::executable;
use crate::os::phase::THREADED;
use crate::store;

/// Every region of a file. Addresses are link-time ones, and each list is sorted.
#[derive(Default, Serialize, Deserialize)]
pub struct Catalogue<'a> {
    /// An entry's original address, and the position of a region that has it.
    pub entries: Vec<(u64, usize)>,
    #[serde(borrow)]
    pub regions: Vec<Listed<'a>>,
    /// The accesses that the regions know: an instruction, a pool and an offset.
    pub accesses: Vec<(u64, PoolId, u16)>,
    /// The calls that they may check, with each destination.
    pub destinations: Vec<(u64, u64)>,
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

#[derive(Default)]
pub struct Ahead {
    catalogue: OnceCell<Catalogue<'static>>,
    /// Pools that a region needed, and that could not take their planned layout.
    pub refused: Vec<PoolId>,
}

impl Ahead {
    fn catalogue(&self) -> Option<(&'static Rewritten, &Catalogue<'static>)> {
        let program = rewritten::program()?;
        let decode = || postcard::from_bytes(program.bundle.catalogue).unwrap_or_default();
        Some((program, self.catalogue.get_or_init(decode)))
    }

    /// The start of the region whose cold part holds `address`, or else `address` itself.
    pub(super) fn hot_part(&self, address: u64) -> u64 {
        let find = || {
            let (program, Catalogue { regions, .. }) = self.catalogue()?;
            let after = regions.partition_point(|region| program.live(region.cold) <= address);
            Some(program.live(regions[..after].last()?.hot))
        };
        let found = rewritten::holds_code(address).then(find);
        found.flatten().unwrap_or(address)
    }

    pub fn has_code_for(&self, generation: (PoolId, u32)) -> bool {
        let mut regions = self.catalogue().into_iter().flat_map(|it| &it.1.regions);
        regions.any(|region| region.generations.contains(&generation))
    }

    /// The stored regions that have `address` for an entry.
    pub fn candidates(&self, address: u64) -> Vec<Listed<'static>> {
        let Some((program, catalogue)) = self.catalogue() else {
            return Vec::new();
        };
        let (entries, regions) = (&catalogue.entries, &catalogue.regions);
        let rest = &entries[entries.partition_point(|entry| program.live(entry.0) < address)..];
        let found = rest.iter().take_while(|it| program.live(it.0) == address);
        found.map(|entry| regions[entry.1].clone()).collect()
    }

    /// Whether one of `generations` is current, and the others are too or have pools that are wide.
    fn may_be_had(&self, generations: &[(PoolId, u32)]) -> bool {
        let may_come = |&(id, _): &(PoolId, u32)| {
            store::get(id).generation().is_none() && !self.refused.contains(&id)
        };
        generations.iter().any(is_current)
            && generations.iter().all(|it| is_current(it) || may_come(it))
    }
}

impl Jit {
    /// The region, if the program's code is as it assumed and does nothing that it does not expect.
    pub fn agreeable(&self, listed: &Listed) -> Option<Stored> {
        let (program, catalogue) = self.ahead.catalogue()?;
        if !self.ahead.may_be_had(&listed.generations) {
            return None;
        }
        let stored: Stored = postcard::from_bytes(listed.stored).ok()?;
        let is_foreseen = |&address: &u64| {
            let fact = self.facts.seen(program.live(address));
            (fact.iter().flat_map(|fact| fact.accesses()))
                .filter(|&(id, _)| store::get(id).generation().is_some())
                .flat_map(|(id, offsets)| offsets.iter().map(move |&offset| (address, id, offset)))
                .all(|access| catalogue.accesses.binary_search(&access).is_ok())
        };
        let goes_as_foreseen = |&call: &u64| {
            let rest =
                &catalogue.destinations[catalogue.destinations.partition_point(|it| it.0 < call)..];
            let foreseen = &rest[..rest.partition_point(|it| it.0 == call)];
            let is_foreseen =
                |seen: &Destination| foreseen.iter().any(|it| program.live(it.1) == seen.address);
            foreseen.is_empty()
                || match self.destinations.of(program.live(call)) {
                    Destinations::Unseen => true,
                    Destinations::Seen(seen) => seen.iter().all(is_foreseen),
                    Destinations::Open => false,
                }
        };
        let agrees = stored.threaded == THREADED.load(Relaxed)
            && !(stored.unpatched.iter()).any(|&it| self.text.patches.contains(program.live(it)))
            && stored.region.addresses.iter().all(is_foreseen)
            && (!stored.region.checks_calls
                || stored.region.addresses.iter().all(goes_as_foreseen))
            && digest(self, &stored.read, program.bias.0) == stored.digest;
        agrees.then_some(stored)
    }

    /// Makes a stored region the current code for its entries.
    pub fn adopt(&mut self, listed: &Listed, mut stored: Stored) -> Result<(), Declined> {
        let program = rewritten::program().ok_or(Declined::NotInModule)?;
        let origin = program.live(listed.hot);
        if (self.regions.before(origin)).is_none_or(|it| self.regions.get(it).origin != origin) {
            let relocate = |&(offset, relocation): &(usize, Relocation)| {
                let bytes = relocation.bytes(program.bias.0, thread::scratch_offset() as i32);
                let place = (origin as usize + offset) as *mut u8;
                // SAFETY: it is writable now, and nothing has run in this region yet.
                unsafe { place.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
            };
            executable::with_writable(program.code(), || {
                stored.relocations.iter().for_each(relocate)
            })
            .or(Err(Declined::Unwritable))?;
            executable::synchronise();
        }
        let addresses = stored.region.addresses.iter_mut();
        for address in addresses.chain(&mut stored.entries) {
            *address = program.live(*address);
        }
        let fresh = Fresh {
            origin,
            region: stored.region,
            entries: stored.entries,
            tier: Tier::Full,
        };
        (self.regions).install(&fresh, true, std::iter::empty(), &self.text.patches);
        Ok(())
    }
}

pub fn is_current(&(id, number): &(PoolId, u32)) -> bool {
    (store::get(id).generation()).is_some_and(|generation| generation.number == number)
}
