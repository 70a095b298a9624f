//! The JIT: what is known of the program's instructions, the regions emitted for them, and the
//! patches that lead there. A bare number is a live address here.

pub mod ahead;
mod destinations;
mod facts;
mod jump_tables;
mod learning;
mod patches;
mod program;
pub mod regions;
pub mod returns;
mod scan;
mod text;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use emitter::{Callees, Options, Pass, PoolId};
use iced_x86::{Code, Instruction};
use rustc_hash::FxHashMap;

use crate::config::Config;
use crate::host::{rewritten, thread};
use crate::os::phase::THREADED;
use crate::os::{executable, ranges};
use regions::{Exit, Loaded, Regions};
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
    /// By the return address of a call to `malloc` or `new`, its keys among the sites.
    pub allocations: FxHashMap<u64, Vec<u64>>,
    busiest: Busiest,
    destinations: destinations::Checked,
    callees: Callees,
    /// The cases of the indirect jumps that regions have met.
    cases: RefCell<FxHashMap<u64, Vec<u64>>>,
    options: Options,
    /// How many regions may be optimised.
    fuel: u64,
}

impl Jit {
    pub fn new(config: &Config, busiest: Busiest) -> Self {
        let mut regions = Regions::default();
        rewritten::program().inspect(|program| regions.add_full_arena(program.code()));
        Self {
            text: Text::default(),
            regions,
            facts: Default::default(),
            ahead: Default::default(),
            allocations: Default::default(),
            busiest,
            destinations: Default::default(),
            callees: Default::default(),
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
        self.regions.arenas().chain(self.text.patches.own_pages())
    }

    pub fn is_emitted(&self, address: u64) -> bool {
        self.regions.holds(address) || self.text.patches.owns_page(address)
    }

    pub fn exit_at(&self, address: u64) -> Option<Exit<'_>> {
        self.regions.exit_at(address, self.ahead.hot_part(address))
    }

    /// Says whether a patch led to one of the regions that `is_outdated` picks.
    pub fn retire(&mut self, is_outdated: impl Fn(&Loaded) -> bool) -> bool {
        self.regions.retire(&self.text.patches, is_outdated)
    }

    pub fn retire_pool(&mut self, pool: PoolId) {
        self.retire(|loaded| loaded.region.generations.iter().any(|used| used.0 == pool));
    }

    pub fn retire_around(&mut self, address: u64) -> bool {
        self.retire(|it| it.span.contains(&address) && it.region.addresses.contains(&address))
    }

    /// Makes the instruction at `address` a jump into emitted code.
    pub fn patch(&mut self, address: u64) -> Result<(), Declined> {
        if !self.text.patches.jumps_at(address) {
            // No region may leave for an instruction that has become a trap.
            for victim in self.text.set_jump(address)? {
                self.retire_around(victim);
            }
            // Nor may one for this instruction leave for it, which it may have been emitted to do.
            self.retire(|loaded| loaded.entries.contains(&address));
        }
        Ok(())
    }

    /// Patches the first of `candidates` that is no jump yet, and can be one.
    pub fn patch_any(&mut self, candidates: Vec<u64>) -> Option<u64> {
        (candidates.into_iter())
            .find(|&it| !self.text.patches.jumps_at(it) && self.patch(it).is_ok())
    }

    pub fn unload(&mut self, range: &Range<u64>) {
        if self.text.is_watched(range) {
            self.retire(|loaded| ranges::overlap(&loaded.span, range));
            self.text.unload(range);
            self.facts.unload(range);
            self.destinations.unload(range);
            (self.callees, self.cases) = Default::default();
        }
    }

    /// Emits a region near its code, for `address` and those of `also` that lack one. Returns its origin.
    pub fn emit(&mut self, address: u64, also: &[u64]) -> Result<u64, Declined> {
        let is_wanted = |&other: &u64| {
            other != address
                && self.text.patches.jumps_at(other)
                && self.regions.entry(other).is_none()
        };
        let entries: Vec<u64> = also
            .iter()
            .copied()
            .filter(is_wanted)
            .chain([address])
            .collect();
        self.options.threaded = THREADED.load(Relaxed);
        let mut options = self.options.clone();
        if self.regions.emitted >= self.fuel {
            options.disabled = Pass::ALL.map(|pass| pass.1).to_vec();
        }
        let mut len = 16 << 10;
        let (origin, region) = loop {
            let room = self
                .regions
                .room_near(entries[0], len)
                .ok_or(Declined::NoRoom)?;
            let region =
                emitter::emit(self, &entries, room.start, &options).or(Err(Declined::NoRoom))?;
            len = region.code.len() as u64;
            if room.start + len <= room.end {
                break (room.start, region);
            }
        };
        // SAFETY: that room is unused.
        unsafe { executable::write_new(origin, &region.code) }.or(Err(Declined::Unwritable))?;
        self.regions.take_room(origin, len);
        let is_system_call = |&at: &u64| self.text.instruction(at).code() == Code::Syscall;
        let only_calls =
            region.generations.is_empty() && region.addresses.iter().any(is_system_call);
        self.regions.system_calls_emitted += u64::from(only_calls);
        self.regions
            .install(origin, region, entries, &self.text.patches);
        Ok(origin)
    }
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
