//! Finds registers for emitted code's own use, and gives the program its own back.
//!
//! Everything is lazy: a borrowed register, saved flags and an index all stay as they are until
//! the program needs the real thing, so a loop pays for them once.

use std::mem::offset_of;

use lifter::x86::{RESULT, RSP, Reg, Regs, each, has};

use super::Machine;
use crate::descriptors::Scratch;
use crate::options::Pass;
use crate::output::{Assembler, asm};
use crate::version::{Holds, State};

/// How many instructions count as "soon" when choosing a register.
const LOOKAHEAD: usize = 12;
const FLAGS: usize = offset_of!(Scratch, flags);
pub const PARKED: usize = offset_of!(Scratch, parked);

fn spill(reg: Reg) -> usize {
    offset_of!(Scratch, spills) + 8 * usize::from(reg)
}

impl Machine<'_> {
    /// A register that is free until the end of the current instruction.
    pub fn temporary(&mut self) -> Reg {
        self.take_register(false)
    }

    /// A register that will hold something for later instructions.
    pub fn lasting_register(&mut self) -> Reg {
        self.take_register(true)
    }

    fn take_register(&mut self, lasts: bool) -> Reg {
        let node = self.node;
        let ahead = std::iter::successors(Some(node), |it| {
            Some(self.inputs.node(it.next.or(it.target)?))
        });
        let soon = (ahead.skip(1).take(LOOKAHEAD)).fold(0, |all, it| all | it.effects.uses());
        let cost = |&reg: &Reg| {
            let is_in = |regs: Regs| u32::from(has(regs, reg));
            let borrowing = is_in(node.before.regs & !self.state.borrowed);
            let eviction = match self.state.holds[usize::from(reg)] {
                Holds::Plain => 0,
                Holds::Base(_) => 8,
                Holds::Record(_) => 12,
                Holds::Index(_) => 20,
            };
            let in_loop = 2 * is_in(node.before.used) + 4 * is_in(node.loop_uses());
            let conflict = 3 * is_in(soon) + in_loop * u32::from(node.in_loop);
            eviction + 2 * borrowing + conflict * u32::from(lasts || borrowing == 1)
        };
        let reg = each(!self.pinned & !(1 << RSP)).min_by_key(cost);
        let reg = reg.expect("no instruction uses every register");
        self.pinned |= 1 << reg;
        self.index_to_address(reg);
        if has(node.before.regs, reg) {
            self.borrow(reg);
        }
        self.state.set(reg, Holds::Plain);
        reg
    }

    pub fn release(&mut self, reg: Reg) {
        self.pinned &= !(1 << reg);
    }

    /// Releases every register but the current instruction's own.
    pub fn unpin(&mut self) {
        self.pinned = self.node.effects.uses();
    }

    fn borrow(&mut self, reg: Reg) {
        if !has(self.state.borrowed, reg) {
            self.out.save(spill(reg), reg);
            self.state.borrowed |= 1 << reg;
        }
    }

    pub fn give_back(&mut self, regs: Regs) {
        for reg in each(regs & self.state.borrowed) {
            self.out.reload(reg, spill(reg));
            self.state.borrowed &= !(1 << reg);
            self.state.set(reg, Holds::Plain);
        }
    }

    /// Puts the program's values in `regs`, without forgetting which objects they point to.
    pub fn restore(&mut self, regs: Regs) {
        self.give_back(regs);
        for reg in each(regs) {
            let is_index = self.state.index_in(reg).is_some();
            if is_index && has(self.later_bases(), reg) && self.has(Pass::MergeTests) {
                self.exclude_outlier(reg);
                self.hold_record(reg);
            }
            self.index_to_address(reg);
        }
    }

    /// Lets emitted code change the flags.
    pub fn free_flags(&mut self) {
        if self.node.before.flags != 0 && !self.state.flags_saved {
            self.with_rax(|out| {
                asm!(out; lahf; seto al);
                out.store(out.scratch(FLAGS), RESULT, 4);
            });
            self.state.flags_saved = true;
        }
    }

    /// Puts the saved flags in place, and leaves them saved as well.
    pub fn load_flags(&mut self) {
        if self.state.flags_saved {
            self.with_rax(|out| {
                out.load(RESULT, out.scratch(FLAGS), 4);
                // Adding 127 overflows exactly when `seto` gave 1.
                asm!(out; add al, 127; sahf);
            });
        }
    }

    /// Frees `rax` for a moment, in the cheapest way that the state allows.
    fn with_rax(&mut self, emit: fn(&mut Assembler)) {
        let (node, out) = (self.node, &mut self.out);
        let unused = (!node.before.regs | self.state.borrowed)
            & !(self.pinned | node.effects.uses() | 1 << RSP);
        if let Some(spare) = each(unused).find(|&reg| self.state.is_plain(reg)) {
            out.add_constant(spare, RESULT, 0);
            emit(out);
            out.add_constant(RESULT, spare, 0);
        } else {
            out.save(PARKED, RESULT);
            emit(out);
            out.reload(RESULT, PARKED);
        }
    }

    pub fn restore_flags(&mut self) {
        self.load_flags();
        self.state.flags_saved = false;
    }

    /// Gives the current instruction the program's flags, if it has to do with them.
    pub fn prepare_flags(&mut self) {
        if self.node.effects.flags_read | self.node.effects.flags_written != 0 {
            self.restore_flags();
        }
    }

    /// Goes to the original program's state.
    pub fn settle(&mut self) {
        self.convert_to(&State::default());
    }

    /// Goes to `goal`, which must know nothing that the present state does not.
    pub fn convert_to(&mut self, goal: &State) {
        for reg in (0..16).filter(|&reg| goal.index_in(reg).is_none()) {
            self.index_to_address(reg);
        }
        // Only moves follow, and a register that is about to be given back can serve here.
        match goal.flags_saved {
            true => self.free_flags(),
            false => self.restore_flags(),
        }
        each(goal.borrowed).for_each(|reg| self.borrow(reg));
        for holder in (0..16).filter(|&holder| goal.held_in(holder).is_some()) {
            if let Some(source) = self.state.record_source(holder, goal) {
                self.out.add_constant(holder, source, 0);
            }
        }
        self.give_back(!goal.borrowed);
        for (reg, wanted) in (0..).zip(goal.holds) {
            if let Holds::Base(pool) = wanted
                && self.state.holds[usize::from(reg)] != wanted
            {
                self.load_pool_base(reg, pool);
            }
        }
        self.state = *goal;
    }
}
