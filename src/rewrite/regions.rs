//! Emits regions for a plan's accesses in the program's own code.
//!
//! Any access may be the first to fault, so each is an entry of some region, and [`choosing`] keeps
//! those that are likely to run. They are emitted for every circumstance that changes their code:
//! with and without threads, and, while there is room, with the alternatives to one pool's layout.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use analysis::layout::{Layout, Packing};
use analysis::plan::Plan;
use analysis::site::Site;
use emitter::{Compressed, Destinations, Fact, Options, OutOfReach, Pass, PoolId, Program};
use iced_x86::{Instruction, Register};
use lifter::Pointer;
use lifter::elf::FileAddress;
use lifter::model::starts_threads;
use lifter::x86::Text;
use runtime::config::Config;
use runtime::standalone::{
    Relocation, Stored, alternatives, base_offset_of, digest, generation_number, offsets_of,
};

use super::choosing::{self, Candidate, MAX_CODE_BYTES};
use super::input::Input;
use super::placing::{self, Code, Unplaced};
use super::planning::Planned;
use super::transfers::Transfers;

/// Neighbouring accesses share a region, and with it most of their code. They share its budget of
/// instructions too, so only this many do, each within this distance of the last.
const MAX_ENTRIES: usize = 32;
const MAX_GAP: u64 = 128;
/// No more candidates are emitted once they have this much code.
const MAX_CANDIDATE_BYTES: usize = 4 * MAX_CODE_BYTES;
/// An access to more pools than this is left to the JIT, which tests only those that it meets,
/// largest first.
const MAX_POOLS_AT_ACCESS: usize = 3;
/// How far before a string instruction its count is looked for.
const LOOK_BACK: u64 = 48;
/// The bytes of a patch's jump.
const JUMP_BYTES: u64 = 5;

/// The program as the emitter would see it at run time, if all went to plan and it were
/// loaded at its link-time addresses.
#[derive(Clone, Copy)]
struct Offline<'a> {
    input: &'a Input<'a>,
    plan: &'a Plan,
    transfers: &'a Transfers,
    facts: &'a BTreeMap<u64, Fact>,
    /// By pool: which of its alternatives it has, and that layout.
    layouts: &'a [Option<(usize, Layout)>],
    threaded: bool,
    patched: &'a BTreeSet<u64>,
    asked: &'a RefCell<Asked>,
}

/// What a region depends on, which the runtime checks before adopting it.
#[derive(Default)]
struct Asked {
    read: BTreeSet<u64>,
    unpatched: BTreeSet<u64>,
}

impl Program for Offline<'_> {
    fn code(&self, address: u64, bytes: &mut [u8; 15]) -> usize {
        if !self.input.is_executable(address) {
            return 0;
        }
        self.asked.borrow_mut().read.insert(address);
        self.input.image.read(address, bytes)
    }

    fn is_patched(&self, address: u64) -> bool {
        let patched = self.patched.contains(&address);
        if !patched {
            self.asked.borrow_mut().unpatched.insert(address);
        }
        patched
    }

    fn fact(&self, address: u64) -> Option<&Fact> {
        self.facts.get(&address)
    }

    fn compressed(&self, pool: PoolId) -> Option<Compressed<'_>> {
        let (alternative, layout) = self.layouts[usize::from(pool)].as_ref()?;
        Some(Compressed {
            generation: generation_number(pool, *alternative, self.threaded),
            layout,
        })
    }

    fn import(&self, _: u64, slot: u64) -> Option<&[u8]> {
        match self.input.image.fixed_pointer_at(slot)? {
            Pointer::Import(name) => Some(name.as_bytes()),
            Pointer::Local(_) => None,
        }
    }

    fn site(&self, address: u64) -> Option<(usize, PoolId)> {
        // A longer call path leaves the choice of pool to the callers, which only the runtime sees.
        let is_here = |path: &Vec<Site>| match &path[..] {
            [site] => site.address == address && site.module == self.input.name,
            _ => false,
        };
        // Only a pool with a layout is sure to have its position for a number.
        let mut pools = self.plan.pools.iter().enumerate();
        let (position, pool) = pools.find(|(position, pool)| {
            pool.is_compressed()
                && !self.plan.blocks.contains_key(position)
                && pool.sites.iter().any(is_here)
        })?;
        Some((pool.object_bytes, position as PoolId))
    }

    fn cases(&self, address: u64) -> Vec<u64> {
        (self.transfers.cases.get(&address).cloned()).unwrap_or_default()
    }

    /// A call whose destinations are unknown would only trap.
    fn destinations(&self, address: u64) -> Destinations<'_> {
        let known = self.transfers.destinations.get(&address);
        known.map_or(Destinations::Open, |it| Destinations::Seen(it))
    }

    fn stride(&self, pool: PoolId) -> usize {
        self.plan.stride(pool.into())
    }

    fn has_cells(&self, pool: PoolId) -> bool {
        self.plan.blocks.contains_key(&pool.into())
    }
}

/// `guessed` says that the plan comes from the DS Graph, which has seen no values.
pub fn emit(input: &Input, planned: &Planned, config: &Config, guessed: bool) -> Code {
    let Planned {
        plan, transfers, ..
    } = planned;
    let blank = Offline {
        input,
        plan,
        transfers,
        facts: &BTreeMap::new(),
        layouts: &[],
        threaded: false,
        patched: &BTreeSet::new(),
        asked: &RefCell::default(),
    };
    let facts = blank.planned_facts();
    let accesses: Vec<u64> = facts.keys().copied().collect();
    // A region cannot be adopted if it leaves for an instruction that a patch has overwritten.
    let overwritten = accesses.iter().flat_map(|&at| blank.overwritten(at));
    let patched = &overwritten.collect();
    let threadings = &[false, true][..1 + usize::from(input.image.imports().any(starts_threads))];
    let neighbours = accesses.chunk_by(|last, next| next - last <= MAX_GAP);
    let groups: Vec<&[u64]> = neighbours.flat_map(|run| run.chunks(MAX_ENTRIES)).collect();

    // The regions for one group of entries, with an alternative layout for one pool.
    let emit_group = |group: usize, changed: (usize, usize)| {
        let disabled = match config.fuel {
            Some(fuel) if group as u64 >= fuel => Pass::ALL.map(|pass| pass.1).to_vec(),
            _ => config.disabled_passes.clone(),
        };
        let regions = threadings.iter().filter_map(|&threaded| {
            let program = Offline {
                facts: &facts,
                layouts: &layouts(plan, changed, threaded),
                threaded,
                patched,
                ..blank
            };
            program.region(groups[group], &disabled).ok()
        });
        regions.collect::<Vec<Unplaced>>()
    };
    let size = |all: &[Unplaced]| all.iter().map(|it| it.0.region.code.len()).sum::<usize>();

    let sites = plan
        .pools
        .iter()
        .flat_map(|pool| pool.sites.iter().flatten());
    let sites: BTreeSet<u64> = (sites
        .filter(|site| site.module == input.name)
        .map(|site| site.address))
    .collect();
    let (mut emitted, mut candidates, mut total) = (Vec::new(), Vec::new(), 0);
    for (group, &entries) in groups.iter().enumerate() {
        if total > MAX_CANDIDATE_BYTES {
            break;
        }
        let new = emit_group(group, (0, 0));
        let addresses = new.iter().take(1).flat_map(|it| &it.0.region.addresses);
        let own: BTreeSet<u64> = addresses
            .copied()
            .filter(|at| facts.contains_key(at))
            .collect();
        let span = entries[0].saturating_sub(MAX_GAP)..=entries[entries.len() - 1];
        candidates.push(Candidate {
            entries,
            accesses: own.into_iter().collect(),
            bytes: size(&new),
            follows_allocation: sites.range(span).next().is_some(),
        });
        total += size(&new);
        emitted.push(new);
    }
    let (chosen, mut room) = choosing::choose(&candidates);

    // By pool, the groups that work on it and the size of their code.
    let mut users = BTreeMap::<usize, (Vec<usize>, usize)>::new();
    let mut regions = Vec::new();
    for group in chosen {
        let new = std::mem::take(&mut emitted[group]);
        for &(pool, _) in new.iter().take(1).flat_map(|it| &it.0.region.generations) {
            let (groups, bytes) = users.entry(pool.into()).or_default();
            groups.push(group);
            *bytes += size(&new);
        }
        regions.extend(new);
    }
    // A pool without links is seldom a large structure, and a run's plan knows its values already.
    users.retain(|&pool, _| guessed && plan.pools[pool].fields.iter().any(|it| it.is_pointer()));
    let mut wanted = Vec::new();
    for &pool in users.keys() {
        wanted.extend((1..alternatives(&plan.pools[pool].fields).len()).map(|it| (pool, it)));
    }
    wanted.sort_by_key(|&(_, alternative)| alternative);
    for changed @ (pool, alternative) in wanted {
        let (groups, bytes) = &users[&pool];
        let records = [0, alternative].map(|it| {
            let layout = &layouts(plan, (pool, it), false)[pool];
            layout.as_ref().map_or(0, |it| it.1.record_bytes())
        });
        if *bytes <= room && choosing::is_worth_code(records[0], records[1]) {
            let new = Vec::from_iter(groups.iter().flat_map(|&group| emit_group(group, changed)));
            if let Some(left) = room.checked_sub(size(&new)) {
                room = left;
                regions.extend(new);
            }
        }
    }
    placing::place(FileAddress(input.end()), regions, &facts, transfers)
}

/// Every pool's planned layout, except that pool `changed.0` has its alternative `changed.1`.
fn layouts(plan: &Plan, changed: (usize, usize), threaded: bool) -> Vec<Option<(usize, Layout)>> {
    let packing = if threaded {
        Packing::Aligned
    } else {
        Packing::Tight
    };
    let layout = |(position, pool): (usize, &analysis::plan::Pool)| {
        let (alternative, fields) = match changed {
            (other, alternative) if other == position => {
                (alternative, &alternatives(&pool.fields)[alternative])
            }
            _ => (0, &pool.fields),
        };
        let layout = Layout::new(plan.stride(position), fields, packing).ok()?;
        pool.is_compressed().then_some((alternative, layout))
    };
    plan.pools.iter().enumerate().map(layout).collect()
}

impl Offline<'_> {
    fn planned_facts(&self) -> BTreeMap<u64, Fact> {
        let mut facts = BTreeMap::<u64, Fact>::new();
        let is_own = |access: &&analysis::plan::Access| {
            access.at.module == self.input.name && self.input.image.is_code(access.at.address)
        };
        for access in self.plan.accesses.iter().filter(is_own) {
            let (address, pool) = (access.at.address, access.pool as PoolId);
            let instruction = emitter::decode(self, address).0;
            let fields = &self.plan.pools[access.pool].fields;
            let offsets = offsets_of(&instruction, access.offset, self.stride(pool), fields);
            let extent = if instruction.is_string_instruction() {
                self.string_bytes(&instruction)
            } else {
                Some(base_offset_of(&instruction, access.offset, &offsets))
            };
            for (offset, extent) in offsets.into_iter().filter_map(|it| Some((it, extent?))) {
                (facts.entry(address).or_default()).add(pool, offset as u16, extent);
            }
        }
        facts.retain(|_, fact| fact.accesses().count() <= MAX_POOLS_AT_ACCESS);
        facts
    }

    /// A guess from the nearest constant for `ecx`. Without one, the JIT will see the real count.
    fn string_bytes(&self, string: &Instruction) -> Option<i32> {
        let count = (1..=LOOK_BACK.min(string.ip())).find_map(|distance| {
            let earlier = emitter::decode(self, string.ip() - distance).0;
            let is_move = earlier.code() == iced_x86::Code::Mov_r32_imm32;
            (is_move && earlier.op0_register() == Register::ECX).then(|| earlier.immediate32())
        })?;
        i32::try_from(u64::from(count) * string.memory_size().size() as u64).ok()
    }

    /// The instructions that a jump at `address` reaches into, with that one.
    fn overwritten(&self, address: u64) -> Vec<u64> {
        let next = |&at: &u64| {
            Some(emitter::decode(self, at).0.next_ip())
                .filter(|next| (at + 1..address + JUMP_BYTES).contains(next))
        };
        std::iter::successors(Some(address), next).collect()
    }

    /// A region as if it were at the end of the program, with the scratch area at the thread pointer.
    fn region(self, entries: &[u64], disabled: &[Pass]) -> Result<Unplaced, OutOfReach> {
        let asked = &RefCell::default();
        let options = Options {
            threaded: self.threaded,
            disabled: disabled.to_vec(),
            ..Options::default()
        };
        let program = Offline { asked, ..self };
        let mut emitted = emitter::emit_movable(&program, entries, self.input.end(), &options)?;
        if !self.input.is_position_independent() {
            (emitted.relocations).retain(|it| matches!(it.1, Relocation::Scratch(_)));
        }
        let Asked { read, unpatched } = asked.take();
        let mut read: Vec<_> = read.into_iter().map(|at| at..at + 15).collect();
        read.dedup_by(|next, range| {
            let joins = next.start <= range.end;
            range.end = if joins { next.end } else { range.end };
            joins
        });
        let stored = Stored {
            relocations: emitted.relocations,
            region: emitted.region,
            entries: entries.to_vec(),
            threaded: self.threaded,
            unpatched: unpatched.into_iter().collect(),
            digest: digest(&self, &read, 0),
            read,
        };
        Ok((stored, emitted.links))
    }
}
