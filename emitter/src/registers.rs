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
            let conflict = has(soon) * 3 + has(node.before.used) * if node.in_loop { 3 } else { 0 };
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

    /// Whether some register is of no use to the rest of the region.
    pub fn has_lasting_register(&self) -> bool {
        let unused = !(self.node().before.used | self.pinned | 1 << RSP);
        each(unused).any(|reg| self.state.holds[usize::from(reg)] == Holds::Plain)
    }

    /// The registers whose present value is the base of an access after the current instruction.
    pub fn later_bases(&self) -> Regs {
        let node = self.node();
        node.next.map_or(0, |next| {
            self.flow.nodes[next].before.bases & !node.effects.writes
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
                self.record_register(reg);
            }
            self.index_to_address(reg);
        }
    }

    fn index_to_address(&mut self, reg: Reg) {
        if let Some(pool) = self.state.index_in(reg) {
            self.free_flags();
            self.decode_index(reg, pool, self.state.may_be_outlier(reg));
            self.state.set(reg, Holds::Plain);
            self.state.tested = self.state.tested.filter(|&tested| tested != reg);
        }
    }

    /// Makes sure that `reg` is a true index. An outlier becomes an address, and the current
    /// instruction starts again, so nothing of it may have been done.
    pub fn exclude_outlier(&mut self, reg: Reg) {
        if let Some(pool) = self
            .state
            .index_in(reg)
            .filter(|_| self.state.may_be_outlier(reg))
        {
            self.free_flags();
            let outlier = self.cold(move |emitter| {
                emitter.decode_outlier(reg);
                emitter.state.set(reg, Holds::Plain);
                emitter.state.tested = None;
                emitter.instruction()
            });
            asm!(self; test Rd(reg), Rd(reg); js =>outlier);
            self.state.set_index(reg, pool, false);
        }
    }

    pub fn decode_index(&mut self, reg: Reg, pool: PoolId, outliers: bool) {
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
        asm!(self; add Rq(reg), [base]; cmp Rq(reg), [base]; cmove Rq(reg), [at::ZERO]; =>done);
    }

    /// May change the flags.
    pub fn multiply(&mut self, to: Reg, from: Reg, factor: usize) {
        // This is on the path from one load to the next, where `imul` takes three cycles.
        let shift = factor.trailing_zeros();
        match factor >> shift {
            1 if to == from => {}
            1 => asm!(self; mov Rq(to), Rq(from)),
            odd @ (3 | 5 | 9) => {
                let sum = MemoryOperand::with_base_index_scale(
                    sized(from, 8),
                    sized(from, 8),
                    odd as u32 - 1,
                );
                self.encode(Instruction::with2(Code::Lea_r64_m, sized(to, 8), sum));
            }
            _ => return asm!(self; imul Rq(to), Rq(from), factor as i32),
        }
        if shift > 0 {
            asm!(self; shl Rq(to), shift as i8);
        }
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

    fn with_rax(&mut self, emit: impl FnOnce(&mut Self, i32)) {
        let parked = self.scratch(offset_of!(Scratch, parked));
        asm!(self; fs mov [parked], rax);
        emit(self, self.scratch(offset_of!(Scratch, flags)));
        asm!(self; fs mov rax, [parked]);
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
        each(goal.borrowed).for_each(|reg| self.borrow(reg));
        for (holder, wanted) in (0..).zip(goal.holds) {
            if let Holds::Record { of, pool, offset } = wanted
                && let Some(source) = self
                    .state
                    .record_source(holder, of, (pool, offset), goal)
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
        if goal.flags_saved {
            self.free_flags()
        } else {
            self.restore_flags()
        }
        self.state = *goal;
    }
}
