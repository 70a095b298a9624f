//! Emitted code in memory.
//!
//! A region that is out of date is only *retired*: its patches trap, and it is emitted again when
//! one is next used. Threads that are still in it carry on, since its tests and the MMU keep it right.
//!
//! A *flush* retires all of them and gives their memory back. Their pages are first closed, so that a
//! thread which is in one, or returns to one, faults and is sent on. They are emptied once every
//! thread has been seen elsewhere. Regions that make system calls last, since threads sleep in those.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use emitter::PoolId;
use rustc_hash::FxHashMap;

use super::arenas::Arenas;
use super::patches::Patches;
use super::shelf::{Exit, Fresh, Loaded, RegionId, Shelf};
use crate::host::dispatch;
use crate::host::thread::{self, Thread};
use crate::os::sys;

/// Flushed pages that a thread has had opened again stay so for this many visits to the runtime.
const REOPENED_FOR: u32 = 16;

/// The positions of the shelves: for code that lasts, the current code, and flushed code that a
/// thread may still be in.
const LASTING: usize = 0;
const CURRENT: usize = 1;
const FLUSHED: usize = 2;

/// A shelf's position, and a region on it.
#[derive(Clone, Copy)]
pub struct Place(usize, RegionId);

#[derive(Default)]
pub struct Regions {
    pub arenas: Arenas,
    shelves: [Shelf; 3],
    /// The current code for an original address.
    entries: FxHashMap<u64, u64>,
    flushed_pages: Vec<Range<u64>>,
    /// How often flushed pages have been closed, and how long it is until they are again.
    closings: u32,
    open_for: u32,
    keeps_for_ever: bool,
    /// Some region makes calls of its own.
    pub makes_calls: bool,
    pub emitted: u64,
    /// Those of them that touch no pool, and only show a system call to the runtime.
    pub system_calls_emitted: u64,
    pub bytes_emitted: u64,
    /// The code on the current shelf that is retired.
    pub retired_bytes: u64,
}

impl Regions {
    pub fn entry(&self, address: u64) -> Option<u64> {
        self.entries.get(&address).copied()
    }

    /// The last region that starts at or before `address`.
    pub fn before(&self, address: u64) -> Option<Place> {
        let places = (0..)
            .zip(&self.shelves)
            .filter_map(|(at, it)| Some(Place(at, it.before(address)?)));
        places.max_by_key(|&place| self.get(place).origin)
    }

    pub fn get(&self, Place(shelf, id): Place) -> &Loaded {
        &self.shelves[shelf].regions[id as usize]
    }

    pub fn get_mut(&mut self, Place(shelf, id): Place) -> &mut Loaded {
        &mut self.shelves[shelf].regions[id as usize]
    }

    pub fn pools_of(&self, place: Place) -> &[PoolId] {
        self.shelves[place.0].pools_of(self.get(place))
    }

    pub fn entries_of(&self, place: Place) -> &[u64] {
        self.shelves[place.0].entries_of(self.get(place))
    }

    /// The region's last snapshot at or before `address`, and whether it is right there.
    pub fn exit_before(&self, Place(shelf, id): Place, address: u64) -> Option<(Exit<'_>, bool)> {
        self.shelves[shelf].exit_before(id, address)
    }

    /// Makes a region the current code for its entries. It may be one that has been retired.
    pub fn install(
        &mut self,
        fresh: &Fresh,
        is_lasting: bool,
        touched: impl Iterator<Item = PoolId>,
        patches: &Patches,
    ) {
        self.makes_calls |= fresh.region.makes_calls;
        let shelf = &mut self.shelves[if is_lasting { LASTING } else { CURRENT }];
        let known = shelf
            .before(fresh.origin)
            .filter(|&id| shelf.regions[id as usize].origin == fresh.origin);
        let id = known.unwrap_or_else(|| shelf.add(fresh, touched));
        shelf.set_retired(id, false);
        for (&entry, &offset) in fresh.entries.iter().zip(&fresh.region.entries) {
            self.entries.insert(entry, fresh.origin + offset as u64);
            patches.lead_to(entry, Some(fresh.origin + offset as u64));
        }
    }

    /// Keeps the ways out of a region that is no entry's current code.
    pub fn add_retired(&mut self, fresh: &Fresh, is_lasting: bool) {
        self.shelves[if is_lasting { LASTING } else { CURRENT }].add(fresh, std::iter::empty());
    }

    /// The regions that are not retired, and were emitted from instructions in `range`.
    pub fn around(&self, range: &Range<u64>) -> Vec<Place> {
        let on_shelf = |at: usize| self.shelves[at].around(range).map(move |id| Place(at, id));
        on_shelf(LASTING).chain(on_shelf(CURRENT)).collect()
    }

    pub fn all(&self) -> impl Iterator<Item = Place> {
        let on_shelf = |at: usize| {
            (0..self.shelves[at].regions.len() as RegionId).map(move |id| Place(at, id))
        };
        (on_shelf(LASTING).chain(on_shelf(CURRENT))).filter(|&place| !self.get(place).retired)
    }

    /// Whether the region has code for the pool's present generation.
    pub fn assumes(&self, place: Place, pool: PoolId) -> bool {
        self.shelves[place.0].assumes(self.get(place), pool)
    }

    /// Says whether a patch led to the region.
    pub fn retire(&mut self, place @ Place(at, id): Place, patches: &Patches) -> bool {
        if self.get(place).retired {
            return false;
        }
        self.retired_bytes += u64::from(at == CURRENT) * u64::from(self.get(place).code_bytes);
        let (shelf, mut is_patched) = (&mut self.shelves[at], false);
        shelf.set_retired(id, true);
        for &entry in shelf.entries_of(&shelf.regions[id as usize]) {
            self.entries.remove(&entry);
            patches.lead_to(entry, None);
            is_patched |= patches.jumps_at(entry);
        }
        is_patched
    }

    /// No thread can return to the regions of code that is being unloaded, so a flush need keep nothing of them.
    pub fn unload(&mut self, range: &Range<u64>) {
        self.shelves[CURRENT].forget_points(range);
    }

    /// The memory of all code, and of what is kept about it.
    pub fn bytes(&self) -> [u64; 2] {
        let flushed: u64 = self.flushed_pages.iter().map(|it| it.end - it.start).sum();
        let kept: u64 = self.shelves.iter().map(Shelf::bytes).sum();
        [
            self.arenas.bytes() + flushed,
            kept + 24 * self.entries.len() as u64,
        ]
    }

    /// About what would go if no pool were compressed: the code that is not retired, and as much again that is
    /// kept about it.
    pub fn current_bytes(&self) -> u64 {
        2 * self.arenas.bytes().saturating_sub(self.retired_bytes)
    }

    /// Whether a flush would give memory back, as far as can be told.
    pub fn can_flush(&self) -> bool {
        self.flushed_pages.is_empty() && !self.keeps_for_ever
    }

    /// For when some thread may get back into emitted code unseen.
    pub fn keep_for_ever(&mut self) {
        self.keeps_for_ever = true;
        self.reopen();
    }

    pub fn flush(&mut self, patches: &Patches) {
        let current: Vec<Place> = self.all().filter(|place| place.0 == CURRENT).collect();
        current
            .into_iter()
            .for_each(|place| _ = self.retire(place, patches));
        if self.can_flush() {
            self.shelves.swap(CURRENT, FLUSHED);
            (self.flushed_pages, self.retired_bytes, self.open_for) = (self.arenas.flush(), 0, 1);
        }
    }

    /// Lets a thread go on that is in the middle of a flushed translation. Says whether its code is still there.
    pub fn reopen(&mut self) -> bool {
        self.open_for = REOPENED_FOR;
        !self.flushed_pages.is_empty() && self.protect_flushed(sys::READ_EXECUTE)
    }

    fn protect_flushed(&self, protection: libc::c_int) -> bool {
        let protect = |it: &Range<u64>| {
            // SAFETY: a thread that faults there is sent on, or has the pages opened again.
            unsafe { sys::protect(it.start, it.end - it.start, protection) }.is_ok()
        };
        self.flushed_pages.iter().all(protect)
    }

    /// `thread` is in no flushed code, though it may return to some. Goes on with a flush that is under way.
    pub fn pass(&mut self, thread: &Thread) {
        if self.flushed_pages.is_empty() || self.keeps_for_ever {
            return;
        }
        if self.open_for > 0 {
            self.open_for -= 1;
            if self.open_for > 0 || !self.protect_flushed(libc::PROT_NONE) && self.reopen() {
                return;
            }
            self.closings += 1;
        }
        thread.passed.store(self.closings, SeqCst);
        if thread::all()
            .all(|it| it.passed.load(SeqCst) == self.closings || dispatch::is_in_call(it))
        {
            for pages in std::mem::take(&mut self.flushed_pages) {
                // SAFETY: no thread is there, and none can get there without a fault.
                unsafe { sys::advise(pages.start, pages.end - pages.start, libc::MADV_DONTNEED) };
            }
            let flushed = std::mem::take(&mut self.shelves[FLUSHED]);
            self.shelves[LASTING].keep_returns(&flushed);
        }
    }
}
