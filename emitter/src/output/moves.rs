//! Loads, stores and sums, in whichever instruction suits their size. They keep the flags.

use std::mem::offset_of;

use analysis::layout::sign_extend;
use iced_x86::{Code, Instruction, MemoryOperand};
use lifter::x86::{Reg, sized};

use super::assembler::{Assembler, asm};
use crate::descriptors::Scratch;

/// The one of `codes` that is for `size`, of 1, 2, 4 and 8 bytes.
fn by_size(size: usize, codes: [Code; 4]) -> Code {
    codes[size.ilog2() as usize]
}

impl Assembler {
    pub fn buffer(&self, offset: usize) -> MemoryOperand {
        self.scratch(offset_of!(Scratch, buffer) + offset)
    }

    pub fn load(&mut self, to: Reg, from: MemoryOperand, size: usize) {
        use Code::{Mov_r32_rm32, Mov_r64_rm64, Movzx_r32_rm8, Movzx_r32_rm16};
        let codes = [Movzx_r32_rm8, Movzx_r32_rm16, Mov_r32_rm32, Mov_r64_rm64];
        let to = sized(to, size.max(4));
        self.encode(Instruction::with2(by_size(size, codes), to, from));
    }

    pub fn load_signed(&mut self, to: Reg, from: MemoryOperand, size: usize) {
        use Code::{Mov_r64_rm64, Movsx_r64_rm8, Movsx_r64_rm16, Movsxd_r64_rm32};
        let codes = [Movsx_r64_rm8, Movsx_r64_rm16, Movsxd_r64_rm32, Mov_r64_rm64];
        self.encode(Instruction::with2(by_size(size, codes), sized(to, 8), from));
    }

    pub fn store(&mut self, to: MemoryOperand, from: Reg, size: usize) {
        use Code::{Mov_rm8_r8, Mov_rm16_r16, Mov_rm32_r32, Mov_rm64_r64};
        let code = by_size(size, [Mov_rm8_r8, Mov_rm16_r16, Mov_rm32_r32, Mov_rm64_r64]);
        self.encode(Instruction::with2(code, to, sized(from, size)));
    }

    pub fn store_immediate(&mut self, to: MemoryOperand, value: u64, size: usize) {
        use Code::{Mov_rm8_imm8, Mov_rm16_imm16, Mov_rm32_imm32, Mov_rm64_imm32};
        let codes = [Mov_rm8_imm8, Mov_rm16_imm16, Mov_rm32_imm32, Mov_rm64_imm32];
        let value = sign_extend(value, size.min(4)) as i32;
        self.encode(Instruction::with2(by_size(size, codes), to, value));
    }

    pub fn load_immediate(&mut self, to: Reg, value: u64) {
        match u32::try_from(value) {
            Ok(value) => asm!(self; mov Rd(to), value as i32),
            Err(_) => asm!(self; mov Rq(to), QWORD value as i64),
        }
    }

    pub fn load_address(&mut self, to: Reg, of: MemoryOperand) {
        self.encode(Instruction::with2(Code::Lea_r64_m, sized(to, 8), of));
    }

    /// A plain move takes no execution unit, unlike `lea`.
    pub fn add_constant(&mut self, to: Reg, from: Reg, constant: i32) {
        if constant != 0 {
            asm!(self; lea Rq(to), [Rq(from) + constant]);
        } else if to != from {
            asm!(self; mov Rq(to), Rq(from));
        }
    }
}
