//! All that is known at a point in emitted code.

use crate::decode::{Operand, RAX, RSP, Reg, Regs, members};
use crate::effects::{ALL_FLAGS, Flags, ZF};
use crate::liveness::Point;
use crate::original::{Kind, Original};
use crate::step::{Step, Test, agreed};
use crate::value::{Form, Index, Value};
use emitter::Recovery;

#[derive(Clone)]
pub struct State {
    /// Where the original program is.
    pub point: Point,
    pub regs: [Value; 16],
    pub spills: [Value; 16],
    /// The program's flags that are in the machine's, and those that are in the scratch area.
    pub flags: Flags,
    pub saved_flags: Flags,
    /// The program's zero flag says whether this register is null.
    pub tested: Option<Reg>,
    /// The program's registers that have a known small value.
    pub constants: [Option<u8>; 16],
    /// Callee-saved registers in which a clone's caller has left an index.
    pub callers: Regs,
    /// The scratch area may say that a result is an index.
    pub has_told: bool,
    pub step: Step,
}

/// No recovery at all: the registers as they stand.
pub const AS_THEY_ARE: Recovery = Recovery {
    borrowed: 0,
    flags_saved: false,
    indices: [Recovery::NO_INDEX; 16],
};

impl State {
    /// The original program's own state.
    pub fn at(point: Point) -> Self {
        Self {
            point,
            regs: std::array::from_fn(Value::of),
            spills: [Value::default(); 16],
            flags: ALL_FLAGS,
            saved_flags: 0,
            tested: None,
            constants: [None; 16],
            callers: 0,
            has_told: false,
            step: Step::default(),
        }
    }

    pub fn set(&mut self, reg: Reg, value: Value) {
        self.regs[reg] = value;
        if reg == RSP {
            self.step.pushed = Default::default();
        }
        if self.step.test.depends_on(reg) {
            self.step.test = Test::None;
        }
    }

    /// Emitted code's own arithmetic has taken the flags.
    pub fn take_flags(&mut self, test: Test) {
        (self.flags, self.step.test) = (0, test);
    }

    /// Whether `regs` hold the program's values.
    pub fn has(&self, regs: Regs) -> bool {
        members(regs).all(|reg| self.regs[reg].is(reg))
    }

    pub fn values(&mut self) -> impl Iterator<Item = &mut Value> {
        self.regs.iter_mut().chain(&mut self.spills)
    }

    /// The registers and the flags that `recovery` would not give the program's values.
    pub fn lost(&self, recovery: &Recovery) -> (Regs, Flags) {
        let is_lost = |&reg: &Reg| {
            let (value, pool) = (&self.regs[reg], recovery.indices[reg]);
            match value.form {
                _ if recovery.borrowed >> reg & 1 != 0 => !self.spills[reg].is(reg),
                // Nothing can fault before the caller has asked which it is.
                Form::Returned(_) => reg != RAX,
                _ if pool == Recovery::NO_INDEX => !value.is(reg),
                Form::Index(index) => index.pool != pool || !value.names.is(reg),
                Form::Outlier => !value.names.is(reg),
                _ => true,
            }
        };
        let regs = (0..16).filter(is_lost).fold(0, |all, reg| all | 1 << reg);
        let flags = if recovery.flags_saved {
            self.saved_flags
        } else {
            self.flags
        };
        match self.step.undefined {
            0 => (regs, ALL_FLAGS & !flags),
            undefined => (regs & !undefined, 0),
        }
    }

    /// The program has run `original`, and goes on at `next`. What the machine has for its results
    /// is for the caller to say.
    pub fn advance(&mut self, original: &Original, next: u64) {
        let effects = &original.effects;
        for value in self.values().filter(|it| it.form != Form::Unknown) {
            let sum = match original.kind {
                Kind::Sum { to, from, addend } => {
                    Some((to, value.names.offset(from).map(|it| it + addend)))
                }
                _ => None,
            };
            value.names.forget(effects.writes);
            sum.inspect(|&(to, offset)| value.names.set(to, offset));
        }
        members(effects.writes).for_each(|reg| self.constants[reg] = None);
        let operands = &original.instruction.operands[..];
        self.tested = match (original.instruction.name, operands) {
            ("test", &[Operand::Gpr(reg, 8), other]) if other == operands[0] => Some(reg),
            _ if effects.flags_written & ZF != 0 => None,
            _ => self.tested.filter(|reg| effects.writes >> reg & 1 == 0),
        };
        if let ("mov", &[Operand::Gpr(reg, 4..), Operand::Immediate(value)]) =
            (original.instruction.name, operands)
        {
            self.constants[reg] = u8::try_from(value).ok();
        }
        self.callers &= !effects.writes;
        self.saved_flags &= !effects.flags_written;
        self.point.address = next;
        self.step = Step {
            is_over: true,
            ..Step::default()
        };
    }

    /// Starts an instruction. Where a register fits two descriptions, `recovery` says which of them
    /// the code ahead relies on.
    pub fn start(&mut self, recovery: &Recovery) {
        for reg in members(self.step.undefined) {
            if recovery.borrowed >> reg & 1 != 0 {
                self.spills[reg] = Value::of(reg);
            } else if recovery.indices[reg] == Recovery::NO_INDEX {
                self.regs[reg] = Value::of(reg);
            }
        }
        if self.step.undefined != 0 {
            (self.flags, self.saved_flags) = (ALL_FLAGS, ALL_FLAGS);
        }
        for reg in 0..16 {
            let (value, spill) = (&mut self.regs[reg], &mut self.spills[reg]);
            if spill.form != Form::Unknown {
                *spill = if spill.is(reg) {
                    Value::of(reg)
                } else {
                    Value::default()
                };
            }
            let is_index = recovery.indices[reg] != Recovery::NO_INDEX;
            match value.form {
                _ if value.is(reg) && !is_index => *value = Value::of(reg),
                Form::Index(index) => value.form = Form::Index(index.without_null()),
                Form::Scaled(index, factor) => {
                    value.form = Form::Scaled(index.without_null(), factor)
                }
                Form::Record {
                    plus_entry: false, ..
                }
                | Form::PoolBase(_) => {}
                _ => *value = Value::default(),
            }
        }
        self.step = Step::default();
    }

    /// The program's branch has shown whether the register that it tested is null.
    pub fn learn_null(&mut self, is_null: bool) {
        if let Some(reg) = self.tested
            && let Some(index) = self.regs[reg]
                .index()
                .filter(|_| self.regs[reg].names.is(reg))
        {
            let null = Some(is_null);
            self.regs[reg].form = Form::Index(Index { null, ..index });
        }
    }

    /// Keeps only what is true of `other` as well, and says whether that was a change.
    pub fn absorb(&mut self, other: &Self) -> bool {
        let mut has_changed = false;
        for (ours, theirs) in self.values().zip(other.regs.iter().chain(&other.spills)) {
            if ours.form != Form::Unknown && ours != theirs {
                has_changed |= update(ours.join(theirs), ours);
            }
        }
        let constants =
            std::array::from_fn(|reg| agreed(&self.constants[reg], &other.constants[reg]));
        has_changed
            | update(constants, &mut self.constants)
            | update(self.flags & other.flags, &mut self.flags)
            | update(self.saved_flags & other.saved_flags, &mut self.saved_flags)
            | update(agreed(&self.tested, &other.tested), &mut self.tested)
            | update(self.callers | other.callers, &mut self.callers)
            | update(self.has_told || other.has_told, &mut self.has_told)
            | (self.step != other.step && update(self.step.join(&other.step), &mut self.step))
    }
}

fn update<T: PartialEq>(value: T, place: &mut T) -> bool {
    std::mem::replace(place, value) != *place
}
