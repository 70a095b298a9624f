//! What the original program may still need at each instruction.
//!
//! Where the region's instructions end, every register is live: with `-fipa-ra` a caller may rely on
//! any that its callee leaves alone. Only a call to an import is taken to follow the psABI.

use crate::decode::{RAX, RDI, RDX, RSI, RSP, Regs};
use crate::effects::{AF, ALL_FLAGS, ARGUMENTS, CALLEE_SAVED, Effects, Flags, PF};
use crate::original::{Kind, Original, Program, instruction_at};
use crate::subject::Subject;
use rustc_hash::{FxHashMap, FxHashSet};

/// An original instruction, and the function whose clone it is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Point {
    pub address: u64,
    pub clone: Option<u64>,
}

impl Point {
    pub fn entry_of(function: u64) -> Self {
        Self {
            address: function,
            clone: Some(function),
        }
    }

    pub fn moved_to(self, address: u64) -> Self {
        Self { address, ..self }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Live {
    pub regs: Regs,
    pub flags: Flags,
    /// Those of `regs` that are seen to be read, which is what makes one a clone's result.
    read: Regs,
    /// Those of `regs` that are needed beyond their lowest byte.
    upper: Regs,
}

impl Live {
    fn assumed(regs: Regs, flags: Flags) -> Self {
        Self {
            regs,
            flags,
            read: 0,
            upper: regs,
        }
    }

    fn join(self, other: Self) -> Self {
        Self {
            regs: self.regs | other.regs,
            flags: self.flags | other.flags,
            read: self.read | other.read,
            upper: self.upper | other.upper,
        }
    }
}

/// By a clone's function, the points that it returns to.
pub type Returns = FxHashMap<u64, Vec<Point>>;

pub struct Liveness<'a> {
    subject: &'a Subject<'a>,
    program: &'a Program,
    returns: &'a Returns,
    /// By a clone's function, the registers that it may change.
    written: FxHashMap<u64, Regs>,
    before: FxHashMap<Point, Live>,
}

impl<'a> Liveness<'a> {
    /// For `wanted`, and all that follows them.
    pub fn find(
        subject: &'a Subject,
        program: &'a Program,
        returns: &'a Returns,
        wanted: impl Iterator<Item = Point>,
    ) -> Self {
        let mut liveness = Self {
            subject,
            program,
            returns,
            written: (returns.keys())
                .map(|&it| (it, written_by(program, it)))
                .collect(),
            before: FxHashMap::default(),
        };
        let mut pending: Vec<Point> = wanted.collect();
        while let Some(point) = pending.pop() {
            if liveness.before.insert(point, Live::default()).is_none() {
                liveness.transfer(point, &mut |next| {
                    pending.push(next);
                    Live::default()
                });
            }
        }
        let mut points: Vec<Point> = liveness.before.keys().copied().collect();
        points.sort_unstable();
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for &point in points.iter().rev() {
                let live = liveness.transfer(point, &mut |next| liveness.at(next));
                changed |= liveness.before.insert(point, live) != Some(live);
            }
        }
        liveness
    }

    pub fn at(&self, point: Point) -> Live {
        self.before[&point]
    }

    fn transfer(&self, point: Point, at: &mut dyn FnMut(Point) -> Live) -> Live {
        let Some(original) = self.program.at(point.address) else {
            return Live::assumed(!0, ALL_FLAGS);
        };
        let next = point.moved_to(original.instruction.end);
        let after = match original.kind {
            Kind::Stop => Live::assumed(!0, ALL_FLAGS),
            Kind::Jump(target) => at(point.moved_to(target)),
            Kind::Branch(target) => at(point.moved_to(target)).join(at(next)),
            Kind::Call => self.after_call(original, next, at),
            Kind::Return => self.after_return(point, at),
            // In a clone it is a tail call. Anywhere else it may be a switch.
            Kind::IndirectJump if original.import.is_some() || point.clone.is_some() => {
                Live::assumed(!0, 0)
            }
            Kind::IndirectJump => Live::assumed(!0, ALL_FLAGS),
            _ => at(next),
        };
        let effects = &original.effects;
        let before = |after: Regs| after & !effects.writes | effects.reads | effects.address;
        let (instruction, inputs) = (&original.instruction, effects.reads | effects.address);
        let low = instruction.low_bytes();
        let is_extension = instruction.name.starts_with("mov");
        let replaced = effects.writes & if is_extension { !0 } else { !low };
        let upper = after.upper & !replaced | inputs & !low;
        let set = instruction.sets_low_byte().map_or(0, |reg| 1 << reg) & !upper;
        Live {
            regs: before(after.regs) & !set,
            read: before(after.read) & !set,
            upper,
            flags: after.flags & !effects.flags_killed | effects.flags_read,
        }
    }

    fn after_call(&self, call: &Original, next: Point, at: &mut dyn FnMut(Point) -> Live) -> Live {
        let returns_here = self.program.at(next.address).is_some();
        let callee = match (call.import.as_deref(), call.instruction.target()) {
            // A landing pad may read any callee-saved register.
            (Some("_Znwm"), _) => Live::assumed(1 << RDI | CALLEE_SAVED, 0),
            (Some("_ZdlPvm"), _) => Live::assumed(1 << RDI | 1 << RSI, 0),
            _ if call.allocates() || call.frees() => Live::assumed(1 << RDI, 0),
            (Some(_), _) => Live::assumed(ARGUMENTS | 1 << RAX, 0),
            (None, Some(function)) if returns_here && self.program.at(function).is_some() => {
                at(Point::entry_of(function))
            }
            (None, Some(function)) => Live::assumed(!0, self.flags_passed_to(function)),
            (None, None) => Live::assumed(!0, 0),
        };
        let after = at(next);
        callee.join(Live {
            regs: after.regs & CALLEE_SAVED,
            read: after.read & CALLEE_SAVED,
            upper: after.upper & CALLEE_SAVED,
            flags: 0,
        })
    }

    fn after_return(&self, point: Point, at: &mut dyn FnMut(Point) -> Live) -> Live {
        let Some(function) = point.clone else {
            // No convention returns parity or the auxiliary carry.
            let flags = ALL_FLAGS & !(PF | AF);
            return Live {
                regs: !0,
                upper: !0,
                read: 1 << RAX | 1 << RDX,
                flags: if self.subject.returns_no_flags {
                    0
                } else {
                    flags
                },
            };
        };
        let callers = self.returns.get(&function).into_iter().flatten();
        let live = callers.fold(Live::default(), |live, &next| live.join(at(next)));
        let written = self.written.get(&function).unwrap_or(&!0);
        let regs = live.regs & !written | live.read | CALLEE_SAVED | 1 << RSP;
        Live {
            regs,
            upper: regs,
            ..live
        }
    }

    /// The flags that a function's first few instructions read.
    fn flags_passed_to(&self, function: u64) -> Flags {
        const FEW: usize = 4;
        let (mut address, mut read, mut killed) = (function, 0, 0);
        for _ in 0..FEW {
            let Some(instruction) = instruction_at(self.subject.source, address) else {
                break;
            };
            let effects = Effects::of(&instruction);
            read |= effects.flags_read & !killed;
            killed |= effects.flags_written;
            if instruction.name.starts_with('j') || matches!(instruction.name, "call" | "ret") {
                break;
            }
            address = instruction.end;
        }
        read
    }
}

/// With all that it calls. Where that is not known, it is every register.
fn written_by(program: &Program, function: u64) -> Regs {
    let (mut pending, mut seen, mut written) = (vec![function], FxHashSet::default(), 0);
    while let Some(address) = pending.pop() {
        if !seen.insert(address) {
            continue;
        }
        let Some(original) = program.at(address) else {
            return !0;
        };
        written |= original.effects.writes;
        let (next, target) = (original.instruction.end, original.instruction.target());
        match original.kind {
            _ if original.is_transfer() && target.is_none() => return !0,
            Kind::Return | Kind::Stop => {}
            Kind::Jump(target) => pending.push(target),
            _ => pending.extend(target.into_iter().chain([next])),
        }
    }
    written
}
