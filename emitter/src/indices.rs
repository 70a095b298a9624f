//! Index conversion: the instructions that mean the same on indices as on addresses.
//!
//! Indices into one pool are ordered as their addresses are, and null is 0 in both. An outlier's
//! code is only equal or unequal to others. None of them has its address's parity.

use analysis::layout::Encoding;
use iced_x86::{Code, Instruction, Mnemonic, OpKind, RflagsBits};

use crate::Pass;
use crate::access::Piece;
use crate::effects::{RSP, number, sized};
use crate::guard::Record;
use crate::registers::Lifetime;
use crate::state::Holds;
use crate::versions::{Emitter, Path, asm};

impl Emitter<'_> {
    /// Whether nothing reads a flag that comparing codes would set differently.
    fn may_compare(&self, ordered: bool) -> bool {
        let reliable = if ordered {
            !(RflagsBits::PF | RflagsBits::AF)
        } else {
            RflagsBits::ZF
        };
        self.node().flags_after & !reliable == 0
    }

    /// Emits a copy, null test or comparison between registers, if that can leave indices be.
    pub fn between_registers(&mut self) -> bool {
        let node = self.node();
        if let Some((to, from)) = node
            .registers_of(Mnemonic::Mov)
            .filter(|(to, from)| to != from && *to != RSP)
        {
            let (index, outliers) = (self.state.index_in(from), self.state.may_be_outlier(from));
            self.give_back(1 << from);
            let after = node
                .next
                .map_or(0, |next| self.flow.nodes[next].before.bases);
            let both = 1 << to | 1 << from;
            // Nothing else tells that the two are equal, and each would work the record out.
            if index.is_some()
                && !outliers
                && node.lap.is_some()
                && after & both == both
                && node.before.flags == 0
                && self.options.has(Pass::MergeTests)
            {
                self.hold_record(from);
            }
            self.copy();
            self.state.overwrite(1 << to);
            if let Some((holder, ..)) = self.state.record_of(from)
                && let Holds::Record { of, .. } = &mut self.state.holds[usize::from(holder)]
            {
                *of |= 1 << to;
            }
            index.inspect(|&pool| self.state.set_index(to, pool, outliers));
            self.state.non_null |= (self.state.non_null >> from & 1) << to;
            return true;
        }
        let Some((first, second)) = node.registers_of(node.instruction.mnemonic()) else {
            return false;
        };
        let Some(pool) = self
            .state
            .index_in(first)
            .filter(|&pool| self.state.index_in(second) == Some(pool))
        else {
            return false;
        };
        let outliers = self.state.may_be_outlier(first) || self.state.may_be_outlier(second);
        if node.conditional_move().is_some() {
            self.restore_flags();
            self.copy();
            self.state.overwrite(1 << first);
            self.state.set_index(first, pool, outliers);
            return true;
        }
        let null_test = node.instruction.mnemonic() == Mnemonic::Test && first == second;
        // An outlier need not be an address, and may be negative.
        if null_test && node.flags_after & RflagsBits::SF != 0 {
            self.exclude_outlier(first);
        }
        let unaffected = match node.instruction.mnemonic() {
            Mnemonic::Test => null_test && self.may_compare(true),
            Mnemonic::Cmp => self.may_compare(!outliers),
            _ => false,
        };
        if unaffected {
            self.copy();
            (self.state.flags_saved, self.state.tested) = (false, null_test.then_some(first));
        }
        unaffected
    }

    /// Emits an instruction that adds a constant to a pointer, if the sum is known to point into
    /// the same object. Then it needs no test of its own.
    pub fn moves_within_object(&mut self) -> bool {
        let node = self.node();
        let Some((to, from, distance)) = node.pointer_step() else {
            return false;
        };
        // First, because a borrowed register may be holding its own pointer's record.
        self.give_back(1 << from);
        let followed =
            (node.next).is_some_and(|next| self.flow.nodes[next].before.bases & (1 << to) != 0);
        let Some((pool, offset)) = (self.state.object_of(from))
            .map(|(pool, offset)| (pool, i64::from(offset) + distance))
            .filter(|&(pool, offset)| (0..=self.program.stride(pool) as i64).contains(&offset))
            .filter(|_| followed && self.options.has(Pass::MergeTests))
        else {
            return false;
        };
        self.exclude_outlier(from);
        let mut holder = self.hold_record(from);
        let relative = matches!(
            self.state.holds[usize::from(holder)],
            Holds::Record { relative: true, .. }
        );
        if node.effects.uses() & (1 << holder) != 0
            || matches!(self.state.holds[usize::from(holder)], Holds::Record { of, .. } if of & self.later_bases() != 0)
        {
            let shared = std::mem::replace(&mut holder, self.take_register(Lifetime::Lasting));
            asm!(self; mov Rq(holder), Rq(shared));
        }
        let _ = self.original();
        self.state
            .set_record(holder, to, pool, offset as i16, relative);
        true
    }

    /// Emits an access to a whole pointer field, if that needs no address.
    pub fn pointer_access(&mut self, piece: &Piece, record: Record) -> Option<Path> {
        let node = self.node();
        let (instruction, field, stored) = (&node.instruction, piece.field, record.operand(0));
        let ordered = matches!(
            field.encoding,
            Encoding::Index {
                outliers: false,
                bytes: 4,
                ..
            }
        );
        if instruction.code() == Code::Cmp_rm64_imm8
            && instruction.immediate(1) == 0
            && field.is_pointer()
        {
            let differing = RflagsBits::PF | if ordered { 0 } else { RflagsBits::SF };
            let code = match field.bytes() {
                _ if node.flags_after & differing != 0 => return None,
                1 => Code::Cmp_rm8_imm8,
                2 => Code::Cmp_rm16_imm8,
                _ => Code::Cmp_rm32_imm8,
            };
            return Some(self.run_on(Instruction::with2(code, stored, 0).ok()?));
        }
        let Encoding::Index {
            target,
            bytes,
            outliers,
        } = field.encoding
        else {
            return None;
        };
        let other = (0..2).find(|&op| {
            instruction.op_count() == 2 && instruction.op_kind(op) == OpKind::Register
        })?;
        let reg = number(instruction.op_register(other))
            .filter(|&reg| reg != RSP && instruction.op_register(other).is_gpr64())?;
        if instruction.code() == Code::Mov_r64_rm64 {
            self.compressed(target)
                .filter(|_| self.options.has(Pass::Indices))?;
            self.snapshot();
            self.load_bytes(reg, stored, bytes.into());
            self.state.overwrite(1 << reg);
            self.state.set_index(reg, target, outliers);
            return Some(Path::Continues);
        }
        self.state.index_in(reg).filter(|&pool| pool == target)?;
        let either = outliers || self.state.may_be_outlier(reg);
        let is_comparison = instruction.mnemonic() == Mnemonic::Cmp && self.may_compare(!either);
        if instruction.code() == Code::Mov_rm64_r64 && bytes == 4 {
            if !outliers {
                self.exclude_outlier(reg);
            }
            self.snapshot();
            self.store_bytes(stored, reg, 4);
        } else if is_comparison || node.conditional_move().is_some() {
            let (code, mut on_codes) = (self.temporary(), *instruction);
            on_codes.set_op_kind(1 - other, OpKind::Register);
            on_codes.set_op_register(1 - other, sized(code, 8));
            self.snapshot();
            self.load_bytes(code, stored, bytes.into());
            let path = self.run_on(on_codes);
            if !is_comparison {
                self.state.set_index(reg, target, either);
            }
            return Some(path);
        } else {
            return None;
        }
        Some(Path::Continues)
    }
}
