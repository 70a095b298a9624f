//! The JIT: what is known of the program's instructions, the regions emitted for them, and the
//! patches that lead there. A bare number is a live address here.

pub mod ahead;
mod arenas;
mod destinations;
mod facts;
mod jump_tables;
mod learning;
mod originals;
mod patches;
mod points;
mod program;
pub mod regions;
pub mod returns;
mod scan;
mod shelf;
mod text;
mod tiers;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use emitter::{Callees, Options, Pass, PoolId, Region, Snapshot, Tier};
use iced_x86::{Code, Instruction};
use rustc_hash::FxHashMap;

use crate::config::Config;
use crate::host::{rewritten, thread};
use crate::os::executable;
use crate::os::phase::THREADED;
use regions::{Place, Regions};
pub use shelf::{Exit, Fresh};
pub use text::Text;

/// Why an instruction gets no jump, or no emitted code.
#[derive(Clone, Copy, Debug)]
pub enum Declined {
    NotInModule,
    /// It can run only where it is.
    Unmovable,
    /// There is no place for a trampoline or a region that its code can reach.
    NoRoom,
    Unwritable,
}

/// The size that an allocator's call mostly asks for, and its pool, by the call's keys among the sites.
pub type Busiest = fn(keys: &[u64], region: u64) -> Option<(usize, PoolId)>;

pub struct Jit {
    pub text: Text,
    pub regions: Regions,
    pub facts: facts::Facts,
    pub ahead: ahead::Ahead,
    pub tiers: tiers::Tiers,
    /// By the return address of a call to `malloc` or `new`, its keys among the sites.
    pub allocations: FxHashMap<u64, Vec<u64>>,
    busiest: Busiest,
    /// By access, the faults at which it has not been patched.
    failures: FxHashMap<u64, u64>,
    destinations: destinations::Checked,
    callees: Callees,
    /// By instruction, code that runs it as the program has it. While that is emitted, no fact is known.
    detours: FxHashMap<u64, u64>,
    is_emitting_detour: bool,
    /// The cases of the indirect jumps that regions have met.
    cases: RefCell<FxHashMap<u64, Vec<u64>>>,
    options: Options,
    /// How many regions may be optimised.
    fuel: u64,
}

impl Jit {
    pub fn new(config: &Config, busiest: Busiest) -> Self {
        let mut regions = Regions::default();
        rewritten::program().inspect(|program| regions.arenas.add_full(program.code()));
        Self {
            text: Text::default(),
            regions,
            facts: Default::default(),
            ahead: Default::default(),
            tiers: tiers::Tiers::new(config.tier),
            allocations: Default::default(),
            busiest,
            failures: Default::default(),
            destinations: Default::default(),
            callees: Default::default(),
            detours: Default::default(),
            is_emitting_detour: false,
            cases: Default::default(),
            options: Options {
                scratch: thread::scratch_offset() as i32,
                threaded: false,
                disabled: config.disabled_passes.clone(),
                wrong_offset: config.wrong_offset,
            },
            fuel: config.fuel.unwrap_or(u64::MAX),
        }
    }

    /// The mappings that hold emitted code and trampolines.
    pub fn own_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.regions
            .arenas
            .ranges()
            .chain(self.text.patches.own_pages())
    }

    pub fn is_emitted(&self, address: u64) -> bool {
        self.regions.arenas.hold(address) || self.text.patches.owns_page(address)
    }

    /// The region that emitted code at `address` is in.
    pub fn region_at(&self, address: u64) -> Option<Place> {
        (self.regions.arenas.hold(address))
            .then(|| self.regions.before(self.ahead.hot_part(address)))?
    }

    pub fn exit_at(&self, address: u64) -> Option<Exit<'_>> {
        let (exit, is_there) = self
            .regions
            .exit_before(self.region_at(address)?, address)?;
        is_there.then_some(exit)
    }

    /// Says whether a patch led to one of them.
    fn retire(&mut self, places: Vec<Place>) -> bool {
        let retire = |place| self.regions.retire(place, &self.text.patches);
        places
            .into_iter()
            .map(retire)
            .fold(false, |any, it| any | it)
    }

    pub fn retire_all(&mut self) {
        self.retire(self.regions.all().collect());
    }

    /// For when `pool` has a new generation, or with `is_wide` has none.
    pub fn retire_pool(&mut self, pool: PoolId, is_wide: bool) {
        let is_outdated = |&place: &Place| match is_wide {
            true => self.regions.pools_of(place).contains(&pool),
            false => self.regions.assumes(place, pool),
        };
        self.retire(self.regions.all().filter(is_outdated).collect());
    }

    pub fn retire_around(&mut self, address: u64) -> bool {
        self.retire(self.regions.around(&(address..address + 1)))
    }

    /// The memory of all code, of its trampolines, and of what is kept about both.
    pub fn bytes(&self) -> [u64; 3] {
        let ([code, kept], patches) = (self.regions.bytes(), &self.text.patches);
        [
            code,
            patches.page_bytes(),
            kept + patches.kept_bytes() + self.facts.bytes(),
        ]
    }

    /// Makes the instruction at `address` a jump into emitted code.
    pub fn patch(&mut self, address: u64) -> Result<(), Declined> {
        if !self.text.patches.jumps_at(address) {
            // No region may leave for an instruction that has become a trap.
            for victim in self.text.set_jump(address, !self.tiers.is_eager())? {
                let mut leaving = self.regions.around(&(victim..victim + 1));
                leaving.retain(|&place| self.regions.get(place).may_jump_to(victim));
                self.retire(leaving);
            }
            // Nor may one for this instruction leave for it, which it may have been emitted to do.
            let mut own = self.regions.around(&(address..address + 1));
            own.retain(|&place| self.regions.entries_of(place).contains(&address));
            self.retire(own);
        }
        Ok(())
    }

    /// Patches an access that has faulted, or else a way into it. Without either it faults every time, which the
    /// ledger counts. Trying takes much longer than that, so it is done ever more seldom.
    pub fn patch_access(&mut self, address: u64) {
        let failures = self.failures.get(&address).copied().unwrap_or(0);
        let is_due = (failures + 1).is_power_of_two();
        if !is_due
            || self.patch(address).is_err()
                && self.patch_any(self.text.ways_into(address)).is_none()
        {
            self.failures.insert(address, failures + 1);
        }
    }

    /// Patches the first of `candidates` that is no jump yet, and can be one.
    pub fn patch_any(&mut self, candidates: Vec<u64>) -> Option<u64> {
        (candidates.into_iter())
            .find(|&it| !self.text.patches.jumps_at(it) && self.patch(it).is_ok())
    }

    /// Takes away the patch at `address` if it leads to no access to a compressed pool, and says so.
    pub fn unpatch_if_idle(&mut self, address: u64) -> bool {
        /// More than the instructions from a patch to the access or the system call that it is for.
        const REACH: u64 = 160;
        let is_wanted = |it: &Instruction| {
            it.code() == Code::Syscall || self.facts.pools_at(it.ip()).next().is_some()
        };
        let is_idle = self.text.patches.jumps_at(address)
            && !is_wanted(&self.text.instruction(address))
            && !self
                .text
                .instructions(address..address + REACH)
                .iter()
                .any(is_wanted);
        is_idle && self.text.remove_patch(address).is_ok()
    }

    pub fn unload(&mut self, range: &Range<u64>) {
        if self.text.is_watched(range) {
            self.retire(self.regions.around(range));
            self.regions.unload(range);
            self.tiers.unload(range);
            self.text.unload(range);
            self.facts.unload(range);
            self.destinations.unload(range);
            self.failures.retain(|address, _| !range.contains(address));
            (self.callees, self.cases, self.detours) = Default::default();
        }
    }

    /// Emits and installs a region near its code, for `address` and those of `also` that lack one.
    pub fn emit(&mut self, address: u64, also: &[u64]) -> Result<Fresh, Declined> {
        let is_wanted = |&other: &u64| {
            other != address
                && self.text.patches.jumps_at(other)
                && self.regions.entry(other).is_none()
        };
        // A small region would have no room for them.
        let also = also.iter().copied().filter(|_| self.tiers.is_eager());
        let entries: Vec<u64> = also.filter(is_wanted).chain([address]).collect();
        let tier = self.tiers.choose(address, self.bytes().iter().sum());
        let (fresh, is_lasting) = self.write(entries, tier)?;
        let touched: Vec<PoolId> = (fresh.region.addresses.iter())
            .flat_map(|&it| self.facts.pools_at(it))
            .collect();
        self.regions.system_calls_emitted += u64::from(touched.is_empty() && is_lasting);
        self.regions
            .install(&fresh, is_lasting, touched.into_iter(), &self.text.patches);
        Ok(fresh)
    }

    /// Code that runs the instruction at `address` untranslated. It is retired from the start, so nothing else
    /// leads there.
    pub fn detour(&mut self, address: u64) -> Result<u64, Declined> {
        if !self.text.patches.contains(address) {
            return Ok(address);
        }
        if !self.detours.contains_key(&address) {
            (self.tiers.chosen, self.is_emitting_detour) = (Tier::Warm, true);
            let written = self.write(vec![address], Tier::Warm);
            self.is_emitting_detour = false;
            let (fresh, is_lasting) = written?;
            self.regions.add_retired(&fresh, is_lasting);
            self.detours
                .insert(address, fresh.origin + fresh.region.entries[0] as u64);
        }
        Ok(self.detours[&address])
    }

    /// Emits a region into an arena, and says whether that is one of those that last.
    fn write(&mut self, entries: Vec<u64>, tier: Tier) -> Result<(Fresh, bool), Declined> {
        let address = entries[entries.len() - 1];
        self.options.threaded = THREADED.load(Relaxed);
        let mut options = self.options.clone();
        if self.regions.emitted >= self.fuel {
            options.disabled = Pass::ALL.map(|pass| pass.1).to_vec();
        }
        let (mut len, mut is_lasting) = (16 << 10, self.text.leads_to_system_call(address));
        let (origin, region) = loop {
            let room = (self.regions.arenas)
                .room_near(entries[0], len, is_lasting, self.regions.bytes_emitted)
                .ok_or(Declined::NoRoom)?;
            let region =
                emitter::emit(self, &entries, room.start, &options).or(Err(Declined::NoRoom))?;
            len = region.code.len() as u64;
            if !is_lasting && has_system_call(&region) {
                is_lasting = true;
            } else if room.start + len <= room.end {
                break (room.start, region);
            }
        };
        // SAFETY: that room is unused.
        unsafe { executable::write_new(origin, &region.code) }.or(Err(Declined::Unwritable))?;
        self.regions
            .arenas
            .take(origin, len, if tier == Tier::Full { 32 } else { 16 });
        self.regions.emitted += 1;
        self.regions.bytes_emitted += len;
        let fresh = Fresh {
            origin,
            region,
            entries,
            tier,
        };
        Ok((fresh, is_lasting))
    }
}

fn has_system_call(region: &Region) -> bool {
    let is_call = |it: &Snapshot| region.code[it.offset as usize..].starts_with(&[0x0f, 0x05]);
    region.snapshots.iter().any(is_call)
}

/// A string instruction with 64-bit addresses and no segment.
pub fn is_plain_string(instruction: &Instruction) -> bool {
    use iced_x86::OpKind::{MemoryESRDI, MemorySegRSI};
    let long = instruction
        .op_kinds()
        .any(|kind| matches!(kind, MemoryESRDI | MemorySegRSI));
    long && instruction.is_string_instruction()
        && !instruction.has_segment_prefix()
        && emitter::can_emit(instruction)
}
