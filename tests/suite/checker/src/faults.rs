//! Faults that are planted in sound regions, one at a time, to show that the checker finds them.

use crate::decode::Operand::{Gpr, Immediate, Memory};
use crate::decode::{Instruction, RSP, Reg, decode_all};
use crate::dumped::{Dump, each_dump};
use crate::shared::Shared;
use crate::walk;
use anyhow::Result;
use emitter::descriptors::MAX_POOLS;
use emitter::{Recovery, Region, Snapshot, Trap};
use std::collections::BTreeMap;
use std::path::Path;

/// Each fault takes a check of its whole region, so large regions get only the kinds that are rare.
const LARGE_REGION_BYTES: usize = 6000;
const RARE: usize = 8;
const MAX_PER_REGION: usize = 3;
const MAX_PER_KIND: usize = 40;

/// What has become of one kind of fault.
#[derive(Debug, Default)]
pub struct Tally {
    pub planted: usize,
    /// Where those were that the checker passed.
    pub missed: Vec<u64>,
    /// It may have been planted in something dead, and so be no fault.
    pub may_be_harmless: bool,
}

/// An emitted instruction, with its surroundings.
#[derive(Clone, Copy)]
struct Site<'a> {
    offset: usize,
    instruction: &'a Instruction,
    shared: Option<Shared>,
    snapshot: Option<(usize, Snapshot, Recovery)>,
    before: Option<&'a Site<'a>>,
    /// What a jump from here comes to without a further choice.
    ending: Option<Ending>,
    /// Where the next instruction that raises the stack pointer ends, if this one lowers it.
    raised: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Exit,
    Call,
    Return,
    Request,
    Routine,
    Misfit,
}

#[derive(Clone, Copy)]
enum Change {
    Erase,
    /// Adds to the byte at this distance from the instruction's end.
    Add(usize, u8),
    Flip(usize),
    Recover(Recovery),
    RemoveSnapshot,
    MoveSnapshot,
    Trap,
    Push(Reg),
    /// Lowers the stack pointer by a word less, and raises it to match where this says.
    Shallower(usize),
}

type Kind = (&'static str, fn(&Site) -> Option<Change>);

const KINDS: &[Kind] = &[
    ("an index reaches an exit", |it| {
        it.unconverted(Ending::Exit)
    }),
    ("an index reaches a call", |it| it.unconverted(Ending::Call)),
    ("an index reaches a return", |it| {
        it.unconverted(Ending::Return)
    }),
    ("an index reaches a request", |it| {
        it.unconverted(Ending::Request)
    }),
    ("an index reaches the next instruction", |it| {
        (it.is("add") && matches!(it.shared, Some(Shared::Base(_))) && it.ending.is_none())
            .then_some(Change::Erase)
    }),
    ("null becomes the pool's base", |it| {
        (it.is("cmove") && it.shared == Some(Shared::Zero)).then_some(Change::Erase)
    }),
    ("an outlier is taken for an index", |it| {
        (it.is("js")
            && it.snapshot.is_none()
            && it.before?.is("test")
            && it.before?.instruction.operands[0].size() == 4)
            .then_some(Change::Erase)
    }),
    ("a result is an index unannounced", |it| {
        (it.is("mov") && it.shared == Some(Shared::ReturnedIndex)).then_some(Change::Erase)
    }),
    ("a register is borrowed unsaved", |it| {
        (matches!(it.shared, Some(Shared::Spill(_))) && it.instruction.memory()?.0 == 0)
            .then_some(Change::Erase)
    }),
    ("a register is not given back", |it| {
        (matches!(it.shared, Some(Shared::Spill(_))) && it.instruction.memory()?.0 == 1)
            .then_some(Change::Erase)
    }),
    ("the flags are not saved", |it| {
        it.is("lahf").then_some(Change::Erase)
    }),
    ("the flags are not restored", |it| {
        it.is("sahf").then_some(Change::Erase)
    }),
    ("a pointer is not tested", |it| {
        (it.is("jae") && matches!(it.before?.shared, Some(Shared::Limit(_))))
            .then_some(Change::Erase)
    }),
    ("a store is not checked", |it| {
        (it.is("jne") && it.ending == Some(Ending::Misfit)).then_some(Change::Erase)
    }),
    ("a pointer's store is not checked", |it| {
        (it.is("jae")
            && matches!(it.before?.shared, Some(Shared::Reach(_)))
            && it.ending == Some(Ending::Misfit))
        .then_some(Change::Erase)
    }),
    ("a triple keeps its neighbour's byte", |it| {
        let is_ours = it.snapshot.is_none() && it.before?.is("mov");
        (is_ours && it.is("and") && it.instruction.operands[1] == Immediate(0xff_ffff))
            .then_some(Change::Erase)
    }),
    ("a triple gets its lowest byte for its highest", |it| {
        let is_ours =
            it.snapshot.is_none() && it.before?.snapshot.is_none() && it.before?.is("mov");
        (is_ours
            && it.is("shr")
            && matches!(it.instruction.operands[..], [Gpr(_, 4), Immediate(16)]))
        .then_some(Change::Erase)
    }),
    ("a triple is loaded without its highest byte", |it| {
        let is_raised = it.before?.is("shl") && it.before?.instruction.operands[1] == Immediate(16);
        (it.is("or") && it.snapshot.is_none() && is_raised).then_some(Change::Erase)
    }),
    ("a value is not found in its palette", |it| {
        (it.is("jne") && matches!(it.before?.shared, Some(Shared::Palette(_))))
            .then_some(Change::Erase)
    }),
    ("an exception is taken for a hop", |it| {
        let is_mark = matches!(it.before?.instruction.operands[..], [Memory(code), Immediate(1)] if code.size == 1);
        (it.is("je") && it.snapshot.is_none() && is_mark).then_some(Change::Erase)
    }),
    ("a hop is taken for its usual distance", |it| {
        let is_usual = matches!(it.before?.instruction.operands[..], [Memory(code), Immediate(usual)] if code.size == 1 && !(0..=1).contains(&usual));
        (it.is("jne") && it.snapshot.is_none() && is_usual).then_some(Change::Erase)
    }),
    ("a hop is too long", |it| {
        let is_bound = matches!(
            it.before?.instruction.operands[..],
            [Gpr(..), Immediate(254)]
        );
        (it.is("jae") && it.snapshot.is_none() && is_bound).then_some(Change::Erase)
    }),
    ("a trap follows a store", |it| {
        (it.stores() && it.before?.stores() && !it.snapshot?.1.boundary).then_some(Change::Trap)
    }),
    ("a store is left out", |it| {
        it.stores().then_some(Change::Erase)
    }),
    ("a record's offset is wrong", |it| {
        let [Gpr(..), Memory(from)] = it.instruction.operands[..] else {
            return None;
        };
        let follows_record =
            matches!(it.before?.shared, Some(Shared::PoolBase(_))) && it.before?.is("add");
        (it.is("mov") && follows_record && (1..100).contains(&from.displacement))
            .then_some(Change::Add(1, 1))
    }),
    ("a branch is inverted", |it| {
        (it.instruction.is_conditional_jump() && it.snapshot?.1.boundary).then_some(Change::Flip(5))
    }),
    ("an exit goes astray", |it| {
        (it.is("jmp") && it.instruction.target().is_some() && it.ending == Some(Ending::Exit))
            .then_some(Change::Add(4, 1))
    }),
    ("a recovery forgets an index", |it| {
        it.with_index(|_| Recovery::NO_INDEX)
    }),
    ("a recovery names another pool", |it| {
        it.with_index(|pool| pool + 1)
    }),
    ("a recovery forgets a borrowed register", |it| {
        let recovery = it.snapshot?.2;
        (recovery.borrowed != 0 && it.shared.is_none()).then_some(Change::Recover(Recovery {
            borrowed: 0,
            ..recovery
        }))
    }),
    ("a recovery forgets the flags", |it| {
        let recovery = it.snapshot?.2;
        recovery.flags_saved.then_some(Change::Recover(Recovery {
            flags_saved: false,
            ..recovery
        }))
    }),
    ("a snapshot is missing", |it| {
        (!it.snapshot?.1.boundary
            && it.is("mov")
            && it.instruction.memory().is_some()
            && it.shared.is_none())
        .then_some(Change::RemoveSnapshot)
    }),
    ("a snapshot is another instruction's", |it| {
        (!it.snapshot?.1.boundary).then_some(Change::MoveSnapshot)
    }),
];

/// Nothing that these damage is ever dead, so every one must be found.
const ROUTINE_KINDS: &[Kind] = &[
    ("an index reaches a routine", |it| {
        let indices = it.before?.snapshot?.2.indices;
        let reg = indices.iter().position(|&it| it != Recovery::NO_INDEX)?;
        it.pushes().then_some(Change::Push(reg))
    }),
    ("a routine gets another address", |it| {
        let [Gpr(to, 8), Memory(sum)] = it.instruction.operands[..] else {
            return None;
        };
        let is_address = it.is("lea") && to != RSP && it.ending == Some(Ending::Routine);
        (is_address && it.snapshot.is_none() && sum.displacement != 0).then_some(Change::Add(1, 1))
    }),
    ("a routine gets the stack pointer", |it| {
        it.pushes().then_some(Change::Push(RSP))
    }),
    ("a routine stores another number", |it| {
        (it.pushes() && matches!(it.instruction.operands[..], [Immediate(_)]))
            .then_some(Change::Add(4, 1))
    }),
    ("a routine stores a stale buffer", |it| {
        (it.fills_buffer() && it.ending == Some(Ending::Routine)).then_some(Change::Erase)
    }),
    ("a routine gets an address outside the arena", |it| {
        let before = it.before?;
        let is_bound = before.instruction.operands.get(1) == Some(&Immediate(MAX_POOLS as i64));
        (it.is("jae") && is_bound && before.ending == Some(Ending::Routine))
            .then_some(Change::Erase)
    }),
    ("a routine loads another size", |it| {
        matches!(it.shared, Some(Shared::Load(..=32))).then_some(Change::Add(4, 8))
    }),
    ("a routine stores another size", |it| {
        matches!(it.shared, Some(Shared::Store(..=32))).then_some(Change::Add(4, 8))
    }),
    ("a routine's store is left out", |it| {
        matches!(it.shared, Some(Shared::Store(_))).then_some(Change::Erase)
    }),
    ("a routine's result goes astray", |it| {
        (it.is("pop") && matches!(it.before?.shared, Some(Shared::Load(..=8))))
            .then_some(Change::Flip(1))
    }),
    ("a trap follows a routine's store", |it| {
        matches!(it.before?.shared, Some(Shared::Store(_))).then_some(Change::Trap)
    }),
    ("an access overwrites the red zone", |it| {
        (it.ending == Some(Ending::Routine) && it.snapshot.is_some())
            .then_some(Change::Shallower(it.raised?))
    }),
    ("a tick overwrites the red zone", |it| {
        (it.ending == Some(Ending::Routine) && it.snapshot.is_none())
            .then_some(Change::Shallower(it.raised?))
    }),
    ("the stack pointer stays below the red zone", |it| {
        matches!(it.before?.shared, Some(Shared::Store(_) | Shared::Tick)).then_some(Change::Erase)
    }),
    ("something other than the meter is charged", |it| {
        (it.shared == Some(Shared::Meter)).then_some(Change::Add(5, 4))
    }),
];

impl Site<'_> {
    fn is(&self, name: &str) -> bool {
        self.instruction.name == name
    }

    /// Whether it is a store to a record, whose snapshot tells it from the allocator's.
    fn stores(&self) -> bool {
        let is_ours = self.snapshot.is_some_and(|it| !it.1.boundary) && self.shared.is_none();
        matches!(self.instruction.operands[..], [Memory(to), Gpr(..) | Immediate(_)] if to.base != Some(RSP))
            && self.is("mov")
            && is_ours
    }

    /// Whether it pushes a word for a routine. The program's own `push` has a snapshot.
    fn pushes(&self) -> bool {
        self.is("push") && self.snapshot.is_none() && self.ending == Some(Ending::Routine)
    }

    fn fills_buffer(&self) -> bool {
        self.shared == Some(Shared::Buffer(0)) && matches!(self.instruction.operands[0], Memory(_))
    }

    fn unconverted(&self, ending: Ending) -> Option<Change> {
        let converts = self.is("add") && matches!(self.shared, Some(Shared::Base(_)));
        (converts && self.ending == Some(ending)).then_some(Change::Erase)
    }

    fn with_index(&self, change: fn(u16) -> u16) -> Option<Change> {
        let mut recovery = self.snapshot?.2;
        let pool = recovery
            .indices
            .iter_mut()
            .find(|it| **it != Recovery::NO_INDEX)?;
        *pool = change(*pool);
        Some(Change::Recover(recovery))
    }
}

impl Change {
    fn apply(self, region: &mut Region, site: &Site) {
        const NOP: u8 = 0x90;
        const HLT: u8 = 0xf4;
        let len = (site.instruction.end - site.instruction.address) as usize;
        let (bytes, position) = (
            &mut region.code[site.offset..][..len],
            site.snapshot.map_or(0, |it| it.0),
        );
        match self {
            Self::Erase => bytes.fill(NOP),
            Self::Add(back, addend) => bytes[len - back] = bytes[len - back].wrapping_add(addend),
            Self::Flip(back) => bytes[len.saturating_sub(back)] ^= 1,
            Self::Recover(recovery) => {
                region.snapshots[position].recovery = region.recoveries.len() as u16;
                region.recoveries.push(recovery);
            }
            Self::RemoveSnapshot => _ = region.snapshots.remove(position),
            Self::MoveSnapshot => {
                let address = region.addresses[usize::from(region.snapshots[position].address)];
                region.snapshots[position].address = region.addresses.len() as u16;
                region.addresses.push(address + 1);
            }
            Self::Push(reg) => {
                bytes.fill(NOP);
                bytes[..2].copy_from_slice(&[0x40 | (reg >> 3) as u8, 0x50 | (reg & 7) as u8]);
            }
            Self::Shallower(raised) => {
                for (end, addend) in [(site.offset + len, 8), (raised, -8)] {
                    let bytes = region.code[..end].last_chunk_mut().expect("a displacement");
                    *bytes = (i32::from_le_bytes(*bytes) + addend).to_le_bytes();
                }
            }
            Self::Trap => {
                bytes.fill(HLT);
                region
                    .traps
                    .push((site.offset as u32, Trap::Misfit { at: 0, len: 0 }));
            }
        }
    }
}

/// Where the code from `position` ends, if it has no boundary and takes no conditional jump but its first.
fn ending(dump: &Dump, code: &[Instruction], position: usize) -> Option<Ending> {
    let (subject, first) = (dump.subject(), &code[position]);
    let start = match first.target().filter(|_| first.is_conditional_jump()) {
        Some(target) => code.binary_search_by_key(&target, |it| it.address).ok()?,
        None => position,
    };
    for instruction in &code[start..] {
        let offset = (instruction.address - dump.origin) as u32;
        let snapshots = &dump.region.snapshots;
        let snapshot = snapshots.binary_search_by_key(&offset, |it| it.offset).ok();
        let shared = instruction
            .memory()
            .and_then(|it| Shared::at(&it.1, &subject));
        return match instruction.name {
            _ if instruction.address != first.address
                && snapshot.is_some_and(|it| snapshots[it].boundary) =>
            {
                None
            }
            "jmp" => instruction
                .target()
                .filter(|&it| !subject.has_code_at(it))
                .map(|_| Ending::Exit),
            "call" if shared == Some(Shared::Helper) => Some(Ending::Request),
            "call"
                if matches!(
                    shared,
                    Some(Shared::Load(_) | Shared::Store(_) | Shared::Tick)
                ) =>
            {
                Some(Ending::Routine)
            }
            "call" => Some(Ending::Call),
            "ret" => Some(Ending::Return),
            "hlt" => {
                let is_misfit =
                    |it: &(u32, Trap)| it.0 == offset && matches!(it.1, Trap::Misfit { .. });
                dump.region
                    .traps
                    .iter()
                    .any(is_misfit)
                    .then_some(Ending::Misfit)
            }
            _ => continue,
        };
    }
    None
}

/// Plants faults of every kind in the regions that `--dump-code` has written to `directory`.
pub fn plant_faults(directory: &Path, tallies: &mut BTreeMap<&'static str, Tally>) -> Result<()> {
    let plant_in = |dump: &mut Dump| {
        let most = if dump.region.code.len() > LARGE_REGION_BYTES {
            RARE
        } else {
            MAX_PER_KIND
        };
        let code: Vec<_> =
            decode_all(&dump.region.code[..dump.region.tables], dump.origin).collect();
        let sites: Vec<Site> = (0..code.len())
            .map(|position| site(dump, &code, position))
            .collect();
        walk::check(&dump.subject())?;
        let sound = postcard::to_allocvec(&dump.region)?;
        for (position, (name, choose)) in KINDS.iter().chain(ROUTINE_KINDS).enumerate() {
            let tally = tallies.entry(name).or_default();
            tally.may_be_harmless = position < KINDS.len();
            let chosen = sites.windows(2).filter_map(|pair| {
                let site = Site {
                    before: Some(&pair[0]),
                    ..pair[1]
                };
                Some((site, choose(&site)?))
            });
            for (site, change) in
                chosen.take(MAX_PER_REGION.min(most.saturating_sub(tally.planted)))
            {
                change.apply(&mut dump.region, &site);
                tally.planted += 1;
                if walk::check(&dump.subject()).is_ok() {
                    tally.missed.push(site.instruction.address);
                }
                dump.region = postcard::from_bytes(&sound)?;
            }
        }
        Ok(())
    };
    each_dump(directory, plant_in).map(drop)
}

fn site<'a>(dump: &Dump, code: &'a [Instruction], position: usize) -> Site<'a> {
    let (instruction, region) = (&code[position], &dump.region);
    let offset = (instruction.address - dump.origin) as usize;
    let snapshot = region
        .snapshots
        .binary_search_by_key(&offset, |it| it.offset as usize)
        .ok();
    Site {
        offset,
        instruction,
        shared: instruction
            .memory()
            .and_then(|it| Shared::at(&it.1, &dump.subject())),
        snapshot: snapshot.map(|at| {
            let snapshot = region.snapshots[at];
            (
                at,
                snapshot,
                region.recoveries[usize::from(snapshot.recovery)],
            )
        }),
        before: None,
        ending: ending(dump, code, position),
        raised: stack_move(instruction).filter(|&it| it < 0).and_then(|_| {
            let raises = code[position..].iter().find(|it| stack_move(it) > Some(0));
            Some((raises?.end - dump.origin) as usize)
        }),
    }
}

/// What a `lea` with a displacement of four bytes adds to the stack pointer.
fn stack_move(instruction: &Instruction) -> Option<i64> {
    match (instruction.name, &instruction.operands[..]) {
        ("lea", &[Gpr(RSP, 8), Memory(sum)]) if instruction.end - instruction.address == 8 => {
            Some(sum.displacement)
        }
        _ => None,
    }
}
