//! Kinds of instruction that iced's tables do not name.

use iced_x86::{
    Code, ConditionCode, CpuidFeature, EncodingKind, Instruction, MemoryOperand, Mnemonic, OpKind,
    Register,
};

use super::registers::{Reg, Regs, bit, is_high_byte, number};

/// The registers of an instruction on two whole general registers.
pub fn two_registers(instruction: &Instruction) -> Option<(Reg, Reg)> {
    let (first, second) = (instruction.op0_register(), instruction.op1_register());
    (number(first).zip(number(second))).filter(|_| first.is_gpr64() && second.is_gpr64())
}

/// The destination and the source of a move between whole registers.
pub fn copy(instruction: &Instruction) -> Option<(Reg, Reg)> {
    two_registers(instruction).filter(|_| instruction.mnemonic() == Mnemonic::Mov)
}

/// The destination of a conditional move of 64 bits.
pub fn conditional_move(instruction: &Instruction) -> Option<Reg> {
    let to = instruction.op0_register();
    number(to).filter(|_| to.is_gpr64() && instruction.condition_code() != ConditionCode::None)
}

/// The destination, the source and the constant of an instruction that adds one to a whole register.
pub fn constant_sum(instruction: &Instruction) -> Option<(Reg, Reg, i64)> {
    let to = instruction.op0_register();
    let (from, constant) = match instruction.code() {
        Code::Lea_r64_m if instruction.memory_index() == Register::None => {
            (instruction.memory_base(), displacement(instruction))
        }
        Code::Add_rm64_imm8 | Code::Add_rm64_imm32 | Code::Add_RAX_imm32 => {
            (to, instruction.immediate(1) as i64)
        }
        _ => return None,
    };
    Some((number(to)?, number(from)?, constant)).filter(|_| from.is_gpr64())
}

pub fn displacement(instruction: &Instruction) -> i64 {
    instruction.memory_displacement64() as i64
}

pub fn with_memory(mut instruction: Instruction, memory: MemoryOperand) -> Instruction {
    instruction.set_memory_base(memory.base);
    instruction.set_memory_index(memory.index);
    instruction.set_memory_index_scale(memory.scale);
    instruction.set_memory_displacement64(memory.displacement as u64);
    instruction.set_memory_displ_size(memory.displ_size);
    instruction.set_segment_prefix(memory.segment_prefix);
    instruction
}

pub fn has_high_byte(instruction: &Instruction) -> bool {
    (0..instruction.op_count()).any(|op| is_high_byte(instruction.op_register(op)))
}

pub fn is_x87(instruction: &Instruction) -> bool {
    use CpuidFeature::{FPU, FPU287, FPU387};
    (instruction.cpuid_features().iter()).any(|it| matches!(it, FPU | FPU287 | FPU387))
}

/// A move of one word of a vector register to a general one.
pub fn is_from_vector(instruction: &Instruction) -> bool {
    use Mnemonic::{Movq, Pextrq, Vmovq, Vpextrq};
    matches!(instruction.mnemonic(), Movq | Vmovq | Pextrq | Vpextrq)
        && instruction.op0_register().is_gpr64()
}

/// With AVX-512, libc's `memset` stores a short block with a mask of its bytes.
pub fn is_byte_masked_store(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Vmovdqu8
        && instruction.has_op_mask()
        && instruction.op1_register() != Register::None
}

fn is_aligned_move(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(
        instruction.mnemonic(),
        Movaps | Movapd | Movdqa | Vmovaps | Vmovapd | Vmovdqa | Vmovdqa32 | Vmovdqa64
    )
}

/// The moves of two words that are atomic on a CPU with AVX: Intel's SDM, volume 3, "Guaranteed
/// Atomic Operations".
pub fn moves_pair(it: &Instruction) -> bool {
    is_aligned_move(it) && it.memory_size().size() == 16 && !it.has_op_mask()
}

/// Whether a vector operand may be at any address.
pub fn allows_misalignment(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Movups | Movupd | Movdqu | Lddqu => true,
        Vmovntps | Vmovntpd | Vmovntdq | Vmovntdqa => false,
        _ => instruction.encoding() != EncodingKind::Legacy && !is_aligned_move(instruction),
    }
}

/// The register of a plain 16-byte load.
pub fn whole_xmm_load(instruction: &Instruction) -> Option<u8> {
    use Mnemonic::*;
    let is_plain = match instruction.mnemonic() {
        Movups | Movaps | Movupd | Movapd | Movdqu | Movdqa => true,
        Vmovups | Vmovaps | Vmovdqu | Vmovdqa => instruction.encoding() == EncodingKind::VEX,
        _ => false,
    };
    let to = instruction.op0_register();
    (is_plain && to.is_xmm()).then(|| to.number() as u8)
}

/// The registers of which a common instruction without a memory operand reads no more than the lowest byte.
pub fn low_bytes_read(instruction: &Instruction) -> Regs {
    use Mnemonic::{Add, And, Cmp, Movsx, Movzx, Or, Sbb, Sub, Test, Xor};
    let is_known = match instruction.mnemonic() {
        Movzx | Movsx => instruction.op0_register().size() >= 4,
        Add | And | Cmp | Or | Sbb | Sub | Test | Xor => true,
        _ => set_from_flags(instruction).is_some(),
    };
    let is_plain = is_known
        && !has_high_byte(instruction)
        && instruction.op_kinds().all(|it| it != OpKind::Memory);
    let operands = (0..instruction.op_count()).map(|op| instruction.op_register(op));
    operands
        .filter(|it| is_plain && it.is_gpr8())
        .fold(0, |all, it| all | bit(it))
}

/// The register whose lowest byte a `setcc` writes.
pub fn set_from_flags(instruction: &Instruction) -> Option<Reg> {
    let to = instruction.op0_register();
    let is_low = to.is_gpr8() && !is_high_byte(to);
    number(to).filter(|_| is_low && instruction.condition_code() != ConditionCode::None)
}
