//! The JIT: what is known of the program's instructions, the regions emitted for them, and the
//! patches that lead there.
//!
//! A region that is out of date is only *retired*: its patches trap, and it is emitted again when
//! one is next used. Threads that are still in it carry on, since its tests and the MMU keep it right.

pub mod ahead;
mod decoding;
mod destinations;
mod dump;
mod facts;
mod imports;
mod jump_tables;
pub mod maps;
pub mod modules;
mod patches;
mod returns;
mod scan;
pub mod system_calls;
pub mod text;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use emitter::{
    Callees, Compressed, Destination, Destinations, Fact, Options, Pass, PoolId, Program, Region,
    Snapshot, Trap,
};
use iced_x86::{FlowControl, Instruction};
use rustc_hash::FxHashMap;

use crate::engine::{Engine, THREADED};
use crate::{heap, pool, sys, thread};
use modules::{Module, Modules};
pub use patches::Patches;

/// Arenas grow with the code, so that a little of it takes little address space.
const ARENA_BYTES: RangeInclusive<u64> = 256 << 10..=2 << 20;

/// A region in memory.
pub struct Loaded {
    origin: u64,
    region: Region,
    /// What its addresses lie between.
    span: Range<u64>,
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
pub struct Code {
    pub modules: Modules,
    pub patches: Patches,
    ahead: ahead::Ahead,
    pub facts: FxHashMap<u64, Fact>,
    /// The unused end of each of our mappings for code, by the mapping's start.
    arenas: BTreeMap<u64, Range<u64>>,
    regions: BTreeMap<u64, Loaded>,
    /// The origins of the regions that are not retired.
    current: Vec<u64>,
    /// The current code for an original address.
    entries: FxHashMap<u64, u64>,
    /// Code whose system calls are patched.
    watched: Vec<Range<u64>>,
    callees: Callees,
    /// The cases of the indirect jumps that regions have met.
    cases: RefCell<FxHashMap<u64, Vec<u64>>>,
    /// By the address of an indirect call. `None` once it is not to be checked.
    destinations: FxHashMap<u64, Option<Vec<Destination>>>,
    /// How often a checked call has trapped.
    lessons: u32,
    /// By the return address of a call to `malloc` or `new`, its keys in the table of sites.
    pub allocations: FxHashMap<u64, Vec<u64>>,
    /// Some region makes calls of its own.
    makes_calls: bool,
    pub regions_emitted: u64,
    /// Those of them that touch no pool, and only show a system call to the runtime.
    pub system_calls_emitted: u64,
    pub bytes_emitted: u64,
}

impl Program for Code {
    fn code(&self, address: u64, bytes: &mut [u8; 15]) -> usize {
        let Some(module) = self.modules.at(address).filter(|module| !module.is_runtime) else {
            return 0;
        };
        let live = module.code(address..address + 15);
        bytes[..live.len()].copy_from_slice(live);
        self.patches.undo_in(address, bytes);
        live.len()
    }

    fn is_patched(&self, address: u64) -> bool {
        self.patches.contains(address)
    }

    fn fact(&self, address: u64) -> Option<&Fact> {
        self.facts.get(&address)
    }

    fn compressed(&self, pool: PoolId) -> Option<Compressed<'_>> {
        pool::get(pool).generation().map(|generation| Compressed {
            generation: generation.number,
            layout: &generation.layout,
        })
    }

    fn stride(&self, pool: PoolId) -> usize {
        pool::get(pool).stride()
    }

    fn import(&self, address: u64, slot: u64) -> Option<&[u8]> {
        self.modules.at(address)?.import(slot)
    }

    /// glibc's assembly passes no flags from one function to another, and the psABI passes none
    /// to other modules.
    fn returns_no_flags(&self, address: u64) -> bool {
        (self.modules.at(address)).is_some_and(|module| module.name() == "libc.so.6")
    }

    fn site(&self, address: u64) -> Option<(usize, PoolId)> {
        let stressed = self.regions_emitted.is_multiple_of(2);
        heap::sites::busiest(self.allocations.get(&address)?, stressed)
    }

    fn cases(&self, address: u64) -> Vec<u64> {
        let find = || self.find_cases(address).unwrap_or_default();
        (self.cases.borrow_mut().entry(address).or_insert_with(find)).clone()
    }

    fn destinations(&self, address: u64) -> Destinations<'_> {
        self.destinations_of(address)
    }

    fn callees(&self) -> Option<&Callees> {
        Some(&self.callees)
    }
}

impl Code {
    /// Fails if no module is known to be there, and the list cannot be had anew.
    pub fn module_at(&mut self, address: u64) -> Result<Option<&Module>, Reason> {
        let is_stale = self.modules.is_stale_for(address);
        let refreshed = if is_stale {
            self.modules.refresh()
        } else {
            Ok(())
        };
        self.modules
            .at(address)
            .map_or(refreshed.map(|()| None), |module| Ok(Some(module)))
    }

    /// The mappings that hold emitted code and trampolines.
    pub fn own_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let arenas = self
            .arenas
            .iter()
            .map(|(&start, unused)| start..sys::page_up(unused.end));
        arenas.chain(self.patches.own_pages())
    }

    /// The program's own bytes in a part of a module.
    pub fn original(&self, range: Range<u64>) -> Vec<u8> {
        let code = self
            .modules
            .at(range.start)
            .map(|module| module.code(range.clone()));
        let mut bytes = code.unwrap_or_default().to_vec();
        self.patches.undo_in(range.start, &mut bytes);
        bytes
    }

    pub fn instruction(&self, address: u64) -> Instruction {
        emitter::decode(self, address).0
    }

    pub fn is_emitted(&self, address: u64) -> bool {
        self.arenas
            .range(..=address)
            .next_back()
            .is_some_and(|(_, unused)| address < unused.end)
            || self.patches.owns_page(address)
    }

    pub fn exit_at(&self, address: u64) -> Option<Exit<'_>> {
        let (_, loaded) = self
            .regions
            .range(..=self.ahead.hot_part(address))
            .next_back()?;
        let snapshots = &loaded.region.snapshots;
        let position = snapshots
            .binary_search_by_key(&(address - loaded.origin), |snapshot| {
                snapshot.offset.into()
            })
            .ok()?;
        Some(Exit {
            loaded,
            snapshot: snapshots[position],
        })
    }

    /// Retires the current regions that `is_outdated` picks, and says whether a patch led to one.
    fn retire(&mut self, is_outdated: impl Fn(&Loaded) -> bool) -> bool {
        let mut patched = false;
        self.current.retain(|origin| {
            let loaded = self
                .regions
                .get_mut(origin)
                .expect("regions are never removed");
            loaded.retired = is_outdated(loaded);
            for &entry in loaded.entries.iter().filter(|_| loaded.retired) {
                self.entries.remove(&entry);
                self.patches.lead_to(entry, None);
                patched |= self.patches.jumps_at(entry);
            }
            !loaded.retired
        });
        patched
    }

    pub fn retire_pool(&mut self, pool: PoolId) {
        self.retire(|loaded| loaded.region.generations.iter().any(|used| used.0 == pool));
    }

    pub fn retire_all(&mut self) {
        self.retire(|_| true);
    }

    pub fn retire_around(&mut self, address: u64) -> bool {
        self.retire(|loaded| {
            loaded.span.contains(&address) && loaded.region.addresses.contains(&address)
        })
    }

    /// Makes the instruction at `address` a jump into emitted code, if there is any way to.
    pub fn patch(&mut self, address: u64) -> Option<()> {
        if self.patches.jumps_at(address) {
            return Some(());
        }
        let segment = self.modules.at(address)?.text.clone();
        let mut last = Some(self.instruction(address)).filter(emitter::can_emit)?;
        let (len, mut victims) = (last.len() as u64, Some(Vec::new()));
        while last.next_ip() < address + 5
            && let Some(found) = &mut victims
        {
            // What follows a call or a jump is certain to be jumped to, if it is code at all.
            let runs_on = matches!(
                last.flow_control(),
                FlowControl::Next | FlowControl::ConditionalBranch
            );
            last = self.instruction(last.next_ip());
            found.push(last.ip());
            victims = victims.filter(|_| {
                runs_on && emitter::can_emit(&last) && last.code() != iced_x86::Code::Endbr64
                    || self.is_padding(&last)
            });
        }
        // No region may leave for an instruction that has become a trap.
        for &victim in self
            .patches
            .set_jump(segment, address, len, victims.as_deref())?
        {
            self.retire_around(victim);
        }
        // Nor may one for this instruction leave for it, which it may have been emitted to do.
        self.retire(|loaded| loaded.entries.contains(&address));
        Some(())
    }

    /// Filler between two functions, which nothing runs.
    fn is_padding(&self, instruction: &Instruction) -> bool {
        let function = self
            .modules
            .at(instruction.ip())
            .and_then(|module| module.function_at(instruction.ip()));
        matches!(
            instruction.mnemonic(),
            iced_x86::Mnemonic::Int3 | iced_x86::Mnemonic::Nop
        ) && function.is_some_and(|function| {
            (function.end..function.end.next_multiple_of(16)).contains(&instruction.ip())
        })
    }

    /// Patches one more of the instructions that run into `address`.
    pub fn patch_before(&mut self, address: u64) -> Option<u64> {
        let candidates = self.ways_into(address);
        candidates
            .into_iter()
            .find(|&candidate| !self.patches.jumps_at(candidate) && self.patch(candidate).is_some())
    }

    /// If `access` soon follows a call that allocates only in `pool`, patches the way into that call.
    /// The allocation then runs in line, for the one jump that the access would have needed anyway.
    pub fn patch_allocation(&mut self, access: u64, pool: PoolId) -> Option<()> {
        const NEAR: u64 = 48;
        const CALL_BYTES: u64 = 5;
        // A rewritten file has its regions already.
        crate::standalone::program().is_none().then_some(())?;
        let returns =
            (access.saturating_sub(NEAR)..=access).rfind(|it| self.allocations.contains_key(it))?;
        self.site(returns)
            .filter(|site| site.1 == pool && self.allocations[&returns].len() == 1)?;
        let call = self.instruction(returns - CALL_BYTES);
        (call.is_call_near() && self.callees.allocates(self, &call)).then_some(())?;
        let way = (self.ways_into(call.ip()).into_iter()).find(|&way| way != call.ip())?;
        (self.instruction(way).len() as u64 >= CALL_BYTES).then(|| self.patch(way))?
    }

    pub fn unload(&mut self, range: &Range<u64>) {
        let overlaps = |other: &Range<u64>| other.start < range.end && range.start < other.end;
        if self.watched.iter().any(overlaps) {
            self.retire(|loaded| overlaps(&loaded.span));
            self.modules.visits.give_back();
            self.patches.forget(range);
            (self.callees, self.cases) = Default::default();
            self.facts.retain(|address, _| !range.contains(address));
            self.destinations.retain(|call, _| !range.contains(call));
            self.watched.retain(|text| !overlaps(text));
            self.modules.all.retain(|module| !overlaps(&module.text));
        }
    }

    pub fn remove_patches(&mut self) {
        self.retire_all();
        for text in std::mem::take(&mut self.watched) {
            if self.patches.any_in(text.clone()) {
                self.patches.remove(text);
            }
        }
    }

    /// Emits a region near its code, and loads it.
    fn load(&mut self, entries: Vec<u64>, options: &Options) -> Option<&mut Loaded> {
        let mut least = 16 << 10;
        let (origin, region) = loop {
            let usable = |unused: &Range<u64>| {
                text::is_near(unused.start, entries[0]) && unused.start + least <= unused.end
            };
            let Some((&arena, unused)) = self.arenas.iter().find(|(_, unused)| usable(unused))
            else {
                let usual = self.bytes_emitted.next_power_of_two();
                let len =
                    sys::page_up(least).max(usual.clamp(*ARENA_BYTES.start(), *ARENA_BYTES.end()));
                let start = text::map_code_near(entries[0], len)?;
                self.arenas.insert(start, start..start + len);
                continue;
            };
            let (origin, region) = (
                unused.start,
                emitter::emit(self, &entries, unused.start, options).ok()?,
            );
            least = region.code.len() as u64;
            if origin + least <= unused.end {
                self.arenas.get_mut(&arena)?.start = (origin + least).next_multiple_of(32);
                break (origin, region);
            }
        };
        text::write_new(origin, &region.code)?;
        self.regions_emitted += 1;
        self.bytes_emitted += region.code.len() as u64;
        let is_system_call =
            |&address: &u64| self.instruction(address).code() == iced_x86::Code::Syscall;
        let only_calls =
            region.generations.is_empty() && region.addresses.iter().any(is_system_call);
        self.system_calls_emitted += u64::from(only_calls);
        self.install(origin, region, entries)
    }

    /// Makes the region at `origin` the current code for its entries.
    fn install(&mut self, origin: u64, region: Region, entries: Vec<u64>) -> Option<&mut Loaded> {
        self.makes_calls |= region.makes_calls;
        for (&entry, &offset) in entries.iter().zip(&region.entries) {
            self.entries.insert(entry, origin + offset as u64);
            self.patches.lead_to(entry, Some(origin + offset as u64));
        }
        let span = *region.addresses.iter().min()?..region.addresses.iter().max()? + 1;
        self.current.push(origin);
        Some(self.regions.entry(origin).or_insert(Loaded {
            origin,
            region,
            span,
            entries,
            retired: false,
        }))
    }
}

impl Engine {
    /// Current emitted code for the instruction at `address`. If it has to be emitted, `also` get
    /// theirs in the same region.
    pub fn entry(&mut self, address: u64, also: &[u64]) -> Option<u64> {
        if !self.code.entries.contains_key(&address) && self.adopt(address).is_none() {
            let wanted = |&other: &u64| {
                other != address
                    && self.code.patches.jumps_at(other)
                    && !self.code.entries.contains_key(&other)
            };
            let entries: Vec<u64> = also
                .iter()
                .copied()
                .filter(wanted)
                .chain([address])
                .collect();
            let has_fuel = self
                .config
                .fuel
                .is_none_or(|fuel| self.code.regions_emitted < fuel);
            let options = Options {
                scratch: thread::scratch_offset() as i32,
                threaded: THREADED.load(Relaxed),
                disabled: if has_fuel {
                    self.config.disabled_passes.clone()
                } else {
                    Pass::ALL.map(|pass| pass.1).to_vec()
                },
                wrong_offset: self.config.wrong_offset,
            };
            let origin = self.code.load(entries, &options)?.origin;
            self.describe(origin);
            let region = &mut self.code.regions.get_mut(&origin)?.region;
            region.code = Vec::new();
            region.snapshots.shrink_to_fit();
            region.recoveries.shrink_to_fit();
        }
        self.code.entries.get(&address).copied()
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
