//! Finds registers for emitted code's own use, and gives the program its own back.
//!
//! Everything is lazy: a borrowed register, saved flags and an index all stay as they are until
//! the program needs the real thing, so a loop pays for them once.

use std::mem::offset_of;

use iced_x86::{Code, Instruction, MemoryOperand};

use crate::PoolId;
use crate::descriptors::{Scratch, at};
use crate::effects::{RSP, Reg, Regs, each, sized};
use crate::state::{Holds, State};
use crate::versions::{Emitter, Path, asm};

/// How many instructions count as "soon" when choosing a register.
const LOOKAHEAD: usize = 12;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    Instruction,
    /// It will hold something for later instructions.
    Lasting,
}

impl Emitter<'_> {
    pub fn scratch(&self, offset: usize) -> i32 {
        self.options.scratch + offset as i32
    }

    fn spill(&self, reg: Reg) -> i32 {
        self.scratch(offset_of!(Scratch, spills) + 8 * usize::from(reg))
    }

    /// A register that is free until the end of the current instruction.
    pub fn temporary(&mut self) -> Reg {
        self.take_register(Lifetime::Instruction)
    }

    pub fn take_register(&mut self, lifetime: Lifetime) -> Reg {
        let node = self.node();
        let mut soon = 0;
        let mut ahead = node;
        for _ in 0..LOOKAHEAD {
            let Some(next) = ahead.next.or(ahead.target) else {
                break;
            };
            ahead = &self.flow.nodes[next];
            soon |= ahead.effects.uses();
        }
        let cost = |reg: Reg| {
            let has = |regs: Regs| u32::from(regs & (1 << reg) != 0);
            let borrowing = has(node.before.regs & !self.state.borrowed);
            let eviction = match self.state.holds[usize::from(reg)] {
                Holds::Plain => 0,
                Holds::Base(_) => 8,
                Holds::Record { .. } => 12,
                Holds::Index(_) => 20,
            };
            let conflict = has(soon) * 3
                + if node.in_loop {
                    2 * has(node.before.used) + 4 * has(node.loop_uses())
                } else {
                    0
                };
            eviction
                + 2 * borrowing
                + if lifetime == Lifetime::Lasting || borrowing == 1 {
                    conflict
                } else {
                    0
                }
        };
        let reg = each(!self.pinned & !(1 << RSP))
            .min_by_key(|&reg| cost(reg))
            .expect("no instruction uses every register");
        self.pinned |= 1 << reg;
        self.index_to_address(reg);
        if node.before.regs & (1 << reg) != 0 {
            self.borrow(reg);
        }
        self.state.set(reg, Holds::Plain);
        reg
    }

    /// Whether some register is of no use to the current loop.
    pub fn has_lasting_register(&self) -> bool {
        let unused = !(self.node().loop_uses() | self.pinned | 1 << RSP);
        each(unused).any(|reg| self.state.holds[usize::from(reg)] == Holds::Plain)
    }

    /// The registers whose present value is the base of an access between here and the next call.
    pub fn later_bases(&self) -> Regs {
        let node = self.node();
        node.next.map_or(0, |next| {
            self.flow.nodes[next].before.near & !node.effects.writes
        })
    }

    /// A register for the record that `pointer` points into. If a load is the last access to it,
    /// the load's own destination will do.
    pub fn record_holder(&mut self, pointer: Regs) -> Reg {
        let node = self.node();
        let destination = node.effects.writes & !node.before.regs;
        let is_load = node.instruction.mnemonic() == iced_x86::Mnemonic::Mov
            && node.instruction.op0_register().is_gpr();
        if !is_load
            || destination == 0
            || self.later_bases() & pointer != 0
            || !node.effects.operand.is_some_and(|operand| operand.reads)
        {
            return self.take_register(Lifetime::Lasting);
        }
        let holder = destination.trailing_zeros() as Reg;
        self.state.set(holder, Holds::Plain);
        holder
    }

    /// Moves records that are still needed out of the registers that the current instruction uses.
    pub fn rescue_records(&mut self) {
        for reg in each(self.node().effects.uses()) {
            if let holds @ Holds::Record { of, .. } = self.state.holds[usize::from(reg)]
                && of & self.later_bases() != 0
            {
                let holder = self.take_register(Lifetime::Lasting);
                asm!(self; mov Rq(holder), Rq(reg));
                self.state.set(holder, holds);
                self.state.set(reg, Holds::Plain);
            }
        }
    }

    pub fn release(&mut self, reg: Reg) {
        self.pinned &= !(1 << reg);
    }

    fn borrow(&mut self, reg: Reg) {
        if self.state.borrowed & (1 << reg) == 0 {
            let spill = self.spill(reg);
            asm!(self; fs mov [spill], Rq(reg));
            self.state.borrowed |= 1 << reg;
        }
    }

    pub fn give_back(&mut self, regs: Regs) {
        for reg in each(regs & self.state.borrowed) {
            let spill = self.spill(reg);
            asm!(self; fs mov Rq(reg), [spill]);
            self.state.borrowed &= !(1 << reg);
            self.state.set(reg, Holds::Plain);
        }
    }

    /// Puts the program's values in `regs`, without forgetting which objects they point to.
    pub fn restore(&mut self, regs: Regs) {
        self.give_back(regs);
        for reg in each(regs) {
            let base_later = self.later_bases() & (1 << reg) != 0;
            if base_later
                && self.state.index_in(reg).is_some()
                && self.options.has(crate::Pass::MergeTests)
            {
                self.exclude_outlier(reg);
                self.hold_record(reg);
            }
            self.index_to_address(reg);
        }
    }

    fn index_to_address(&mut self, reg: Reg) {
        if let Some(pool) = self.state.index_in(reg) {
            self.free_flags();
            let nullable = self.state.non_null & (1 << reg) == 0;
            self.decode_index(reg, pool, self.state.may_be_outlier(reg), nullable);
            self.state.set(reg, Holds::Plain);
            self.state.tested = self.state.tested.filter(|&tested| tested != reg);
        }
    }

    /// Makes sure that `reg` is a true index. An outlier becomes an address, and the current
    /// instruction starts again, so nothing of it may have been done.
    pub fn exclude_outlier(&mut self, reg: Reg) {
        if self.state.may_be_outlier(reg) {
            self.free_flags();
            let outlier = self.cold(move |emitter| {
                emitter.decode_outlier(reg);
                emitter.state.set(reg, Holds::Plain);
                emitter.state.tested = None;
                emitter.instruction()
            });
            asm!(self; test Rd(reg), Rd(reg); js =>outlier);
            self.state.outliers &= !(1 << reg);
        }
    }

    pub fn decode_index(&mut self, reg: Reg, pool: PoolId, outliers: bool, nullable: bool) {
        let (done, base) = (self.label(), at::base(pool));
        if outliers {
            let outlier = self.cold(move |emitter| {
                emitter.decode_outlier(reg);
                asm!(emitter; jmp =>done);
                Path::Ended
            });
            asm!(self; test Rd(reg), Rd(reg); js =>outlier);
        }
        self.multiply(reg, reg, self.program.stride(pool));
        asm!(self; add Rq(reg), [base]);
        if nullable {
            asm!(self; cmp Rq(reg), [base]; cmove Rq(reg), [at::ZERO]);
        }
        asm!(self; =>done);
    }

    /// In one instruction at most, which may free the flags.
    pub fn multiply(&mut self, to: Reg, from: Reg, factor: usize) {
        let (index, scale) = (sized(from, 8), factor as u32);
        let sum = match factor {
            1 => return self.add_constant(to, from, 0),
            2 | 3 | 5 | 9 => MemoryOperand::with_base_index_scale(index, index, scale - 1),
            4 | 8 => MemoryOperand::with_index_scale_displ_size(index, scale, 0, 8),
            _ => {
                self.free_flags();
                if !factor.is_power_of_two() {
                    return asm!(self; imul Rq(to), Rq(from), factor as i32);
                }
                self.add_constant(to, from, 0);
                return asm!(self; shl Rq(to), factor.ilog2() as i8);
            }
        };
        self.encode(Instruction::with2(Code::Lea_r64_m, sized(to, 8), sum));
    }

    /// Lets emitted code change the flags.
    pub fn free_flags(&mut self) {
        if self.node().before.flags != 0 && !self.state.flags_saved {
            self.with_rax(|emitter, flags| asm!(emitter; lahf; seto al; fs mov [flags], eax));
            self.state.flags_saved = true;
        }
    }

    /// Puts the saved flags in place, and leaves them saved as well.
    pub fn load_flags(&mut self) {
        if self.state.flags_saved {
            // Adding 127 overflows exactly when `seto` gave 1.
            self.with_rax(|emitter, flags| asm!(emitter; fs mov eax, [flags]; add al, 127; sahf));
        }
    }

    /// Frees `rax` for a moment, in the cheapest way that the state allows.
    fn with_rax(&mut self, emit: impl FnOnce(&mut Self, i32)) {
        let (flags, node) = (self.scratch(offset_of!(Scratch, flags)), self.node());
        let unused = (!node.before.regs | self.state.borrowed)
            & !(self.pinned | node.effects.uses() | 1 << RSP);
        match each(unused).find(|&reg| self.state.holds[usize::from(reg)] == Holds::Plain) {
            Some(0) => emit(self, flags),
            Some(spare) => {
                asm!(self; mov Rq(spare), rax);
                emit(self, flags);
                asm!(self; mov rax, Rq(spare));
            }
            None => {
                let parked = self.scratch(offset_of!(Scratch, parked));
                asm!(self; fs mov [parked], rax);
                emit(self, flags);
                asm!(self; fs mov rax, [parked]);
            }
        }
    }

    pub fn restore_flags(&mut self) {
        self.load_flags();
        self.state.flags_saved = false;
    }

    /// Gives the current instruction the program's flags, if it has to do with them.
    pub fn prepare_flags(&mut self) {
        let effects = &self.node().effects;
        if effects.flags_read | effects.flags_written != 0 {
            self.restore_flags();
        }
    }

    /// Goes to the original program's state.
    pub fn settle(&mut self) {
        self.convert_to(&State::default());
    }

    /// Goes to `goal`, which must know nothing that the present state does not.
    pub fn convert_to(&mut self, goal: &State) {
        for reg in each(!0).filter(|&reg| goal.index_in(reg).is_none()) {
            self.index_to_address(reg);
        }
        // Only moves follow, and a register that is about to be given back can serve here.
        if goal.flags_saved {
            self.free_flags()
        } else {
            self.restore_flags()
        }
        each(goal.borrowed).for_each(|reg| self.borrow(reg));
        for (holder, wanted) in (0..).zip(goal.holds) {
            if let Holds::Record { .. } = wanted
                && let Some(source) = self
                    .state
                    .record_source(holder, goal)
                    .filter(|&source| source != holder)
            {
                asm!(self; mov Rq(holder), Rq(source));
            }
        }
        self.give_back(!goal.borrowed);
        for (reg, wanted) in (0..).zip(goal.holds) {
            if let Holds::Base(pool) = wanted
                && self.state.holds[usize::from(reg)] != wanted
            {
                let pool_base = self.pool_base(pool);
                asm!(self; mov Rq(reg), [pool_base]);
            }
        }
        self.state = *goal;
    }
}
