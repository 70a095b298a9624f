//! Emitted code in memory.
//!
//! A region that is out of date is only *retired*: its patches trap, and it is emitted again when
//! one is next used. Threads that are still in it carry on, since its tests and the MMU keep it right.

use std::collections::BTreeMap;
use std::ops::Range;

use emitter::{Region, Snapshot, Trap};
use rustc_hash::FxHashMap;

use super::patches::Patches;
use crate::os::{executable, sys};
use crate::policy;

/// A region in memory.
pub struct Loaded {
    pub origin: u64,
    pub region: Region,
    /// What its addresses lie between.
    pub span: Range<u64>,
    /// Its entries' original addresses.
    pub entries: Vec<u64>,
    pub retired: bool,
}

/// A point in emitted code where it can be left.
pub struct Exit<'a> {
    pub loaded: &'a Loaded,
    pub snapshot: Snapshot,
}

impl Exit<'_> {
    pub fn original(&self) -> u64 {
        self.loaded.region.addresses[usize::from(self.snapshot.address)]
    }

    pub fn recovery(&self) -> emitter::Recovery {
        self.loaded.region.recoveries[usize::from(self.snapshot.recovery)]
    }

    /// Whether the stack must lose emitted code's return addresses when the region is left here.
    /// Under a retired region, a loop further up the stack would keep coming back to it.
    pub fn ends_calls(&self) -> bool {
        self.loaded.retired || self.loaded.region.checks_calls
    }

    pub fn trap(&self) -> Option<Trap> {
        let traps = &self.loaded.region.traps;
        traps
            .binary_search_by_key(&self.snapshot.offset, |trap| trap.0)
            .ok()
            .map(|position| traps[position].1)
    }
}

#[derive(Default)]
pub struct Regions {
    /// The unused end of each of our mappings for code, by the mapping's start.
    arenas: BTreeMap<u64, Range<u64>>,
    all: BTreeMap<u64, Loaded>,
    /// The origins of the regions that are not retired.
    current: Vec<u64>,
    /// The current code for an original address.
    entries: FxHashMap<u64, u64>,
    /// Some region makes calls of its own.
    pub makes_calls: bool,
    pub emitted: u64,
    /// Those of them that touch no pool, and only show a system call to the runtime.
    pub system_calls_emitted: u64,
    pub bytes_emitted: u64,
}

impl Regions {
    /// For code that has come with the program.
    pub fn add_full_arena(&mut self, code: Range<u64>) {
        self.arenas.insert(code.start, code.end..code.end);
    }

    pub fn arenas(&self) -> impl Iterator<Item = Range<u64>> {
        self.arenas
            .iter()
            .map(|(&start, unused)| start..sys::page_up(unused.end))
    }

    pub fn holds(&self, address: u64) -> bool {
        (self.arenas.range(..=address).next_back()).is_some_and(|(_, unused)| address < unused.end)
    }

    /// At least `len` unused bytes that can reach the code at `address`.
    pub fn room_near(&mut self, address: u64, len: u64) -> Option<Range<u64>> {
        let is_usable =
            |it: &&Range<u64>| executable::is_near(it.start, address) && it.start + len <= it.end;
        self.arenas.values().find(is_usable).cloned().or_else(|| {
            let len = sys::page_up(len).max(policy::code::arena_bytes(self.bytes_emitted));
            let start = executable::map_code_near(address, len)?;
            self.arenas.insert(start, start..start + len);
            Some(start..start + len)
        })
    }

    /// Takes the start of some room for a region that has just been emitted.
    pub fn take_room(&mut self, origin: u64, len: u64) {
        let (_, unused) = self
            .arenas
            .range_mut(..=origin)
            .next_back()
            .expect("room is in an arena");
        unused.start = (origin + len).next_multiple_of(32);
        self.emitted += 1;
        self.bytes_emitted += len;
    }

    pub fn entry(&self, address: u64) -> Option<u64> {
        self.entries.get(&address).copied()
    }

    pub fn get(&self, origin: u64) -> Option<&Loaded> {
        self.all.get(&origin)
    }

    /// Drops what only a region's listing needs.
    pub fn slim(&mut self, origin: u64) {
        let region = &mut self
            .all
            .get_mut(&origin)
            .expect("it has been installed")
            .region;
        region.code = Vec::new();
        region.snapshots.shrink_to_fit();
        region.recoveries.shrink_to_fit();
    }

    /// `hot` is `address`, unless that is in a cold part which lies apart from its region.
    pub fn exit_at(&self, address: u64, hot: u64) -> Option<Exit<'_>> {
        let (_, loaded) = self.all.range(..=hot).next_back()?;
        let snapshots = &loaded.region.snapshots;
        let position =
            snapshots.binary_search_by_key(&(address - loaded.origin), |it| it.offset.into());
        Some(Exit {
            loaded,
            snapshot: snapshots[position.ok()?],
        })
    }

    /// Makes the region at `origin` the current code for its entries.
    pub fn install(&mut self, origin: u64, region: Region, entries: Vec<u64>, patches: &Patches) {
        self.makes_calls |= region.makes_calls;
        for (&entry, &offset) in entries.iter().zip(&region.entries) {
            self.entries.insert(entry, origin + offset as u64);
            patches.lead_to(entry, Some(origin + offset as u64));
        }
        let ends = region
            .addresses
            .iter()
            .min()
            .zip(region.addresses.iter().max());
        let span = ends.map_or(0..0, |(&first, &last)| first..last + 1);
        let loaded = Loaded {
            origin,
            region,
            span,
            entries,
            retired: false,
        };
        if self
            .all
            .insert(origin, loaded)
            .is_none_or(|earlier| earlier.retired)
        {
            self.current.push(origin);
        }
    }

    /// Retires the current regions that `is_outdated` picks, and says whether a patch led to one.
    pub fn retire(&mut self, patches: &Patches, is_outdated: impl Fn(&Loaded) -> bool) -> bool {
        let mut patched = false;
        self.current.retain(|origin| {
            let loaded = self.all.get_mut(origin).expect("regions are never removed");
            loaded.retired = is_outdated(loaded);
            for &entry in loaded.entries.iter().filter(|_| loaded.retired) {
                self.entries.remove(&entry);
                patches.lead_to(entry, None);
                patched |= patches.jumps_at(entry);
            }
            !loaded.retired
        });
        patched
    }
}
