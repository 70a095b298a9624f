//! Vector instructions that move whole 8-byte lanes.
//!
//! Compilers use these to copy or fill neighbouring fields at once, so pointers pass through them.

use iced_x86::{EncodingKind, Instruction, Mnemonic, OpKind, Register};

use super::Translator;
use crate::ssa::{Class, Op, Value, Variable};

/// Where one lane of a result comes from.
#[derive(Clone, Copy)]
enum Pick {
    /// A lane of the first source: the destination in SSE, the second operand in AVX.
    First(u8),
    Second(u8),
    Zero,
    /// This lane of both sources.
    Sum,
}

impl Translator<'_, '_> {
    pub fn read_lane(&mut self, register: Register, lane: u8) -> Value {
        match variable(register, lane) {
            Some(variable) => self.ssa.read(variable),
            None => self.ssa.push(Op::Undefined, 8, &[]),
        }
    }

    pub fn write_lane(&mut self, register: Register, lane: u8, value: Value) {
        if let Some(variable) = variable(register, lane) {
            self.ssa.write(variable, value);
        }
    }

    fn operand_lane(&mut self, instruction: &Instruction, operand: u32, lane: u8) -> Value {
        let register = instruction.op_register(operand);
        if instruction.op_kind(operand) == OpKind::Memory {
            let place = self.place(instruction);
            self.load(place, 8 * lane, lane_size(instruction), class(instruction))
        } else if register.is_gpr() {
            let value = self.read_register(register);
            self.truncate(value, register.size() as u8)
        } else {
            self.read_lane(register, lane)
        }
    }

    /// Translates a lane move, and says whether the instruction is one.
    pub fn vector(&mut self, instruction: &Instruction) -> bool {
        if instruction.op_mask() != Register::None || instruction.is_broadcast() {
            return false;
        }
        let is_data =
            |&it: &u32| matches!(instruction.op_kind(it), OpKind::Register | OpKind::Memory);
        let Some(second @ 1..) = (0..instruction.op_count()).rfind(is_data) else {
            return false;
        };
        let first = second - 1;
        let registers = || (0..=second).map(|operand| instruction.op_register(operand));
        if !registers().all(|it| it == Register::None || it.is_gpr() || it.is_vector_register()) {
            return false;
        }
        let destination = instruction.op0_register();
        let lanes = match destination {
            Register::None => instruction.memory_size().size().div_ceil(8),
            _ => destination.size().div_ceil(8),
        } as u8;

        let mut values = Vec::new();
        for lane in 0..lanes {
            values.push(match pick(instruction, first, second, lane) {
                Some(Pick::First(lane)) => self.operand_lane(instruction, first, lane),
                Some(Pick::Second(lane)) => self.operand_lane(instruction, second, lane),
                Some(Pick::Zero) => self.constant(0),
                Some(Pick::Sum) => {
                    let both = [first, second].map(|it| self.operand_lane(instruction, it, lane));
                    self.ssa.push(Op::Add, 8, &both)
                }
                None => return false,
            });
        }
        for (value, lane) in values.into_iter().zip(0..) {
            if destination == Register::None {
                let (place, size) = (self.place(instruction), lane_size(instruction));
                self.store(place, 8 * lane, size, class(instruction), value);
            } else if destination.is_gpr() {
                self.write_register(destination, value);
            } else {
                self.write_lane(destination, lane, value);
            }
        }
        if destination.is_xmm() && instruction.encoding() != EncodingKind::Legacy {
            let zero = self.constant(0);
            (2..4).for_each(|lane| self.write_lane(destination, lane, zero));
        }
        true
    }
}

/// The source of one lane of the result, for the instructions that move whole lanes.
/// Whether there is one does not depend on the lane.
fn pick(instruction: &Instruction, first: u32, second: u32, lane: u8) -> Option<Pick> {
    use Mnemonic::*;
    use Pick::{First, Second, Zero};
    let control = instruction.immediate8();
    let stores = instruction.op0_kind() == OpKind::Memory;
    let loads = instruction.op_kind(second) == OpKind::Memory;
    // Most instructions work on each 16-byte half alone.
    let (low, high) = (lane & !1, lane | 1);
    let by_lane = |even, odd| Some(if lane == low { even } else { odd });
    // A shuffle of 4-byte elements moves a lane if it picks elements 0 and 1, or 2 and 3.
    let pair = |bits: u8| match bits {
        0b0100 => Some(low),
        0b1110 => Some(high),
        _ => None,
    };
    match instruction.mnemonic() {
        Movaps | Movups | Movapd | Movupd | Movdqa | Movdqu | Lddqu | Movntdq | Movntps
        | Vmovaps | Vmovups | Vmovapd | Vmovupd | Vmovdqa | Vmovdqu | Vmovdqa64 | Vmovdqu64
        | Vmovdqa32 | Vmovdqu32 | Vmovdqu8 | Vmovdqu16 => Some(Second(lane)),
        Movq | Vmovq | Movd | Vmovd => by_lane(Second(0), Zero),
        Movsd | Vmovsd | Movss | Vmovss if loads || stores => by_lane(Second(0), Zero),
        Movsd | Vmovsd | Movlps | Movlpd | Vmovlps | Vmovlpd => by_lane(Second(0), First(1)),
        Movhps | Movhpd | Vmovhps | Vmovhpd if stores => Some(Second(1)),
        Movhps | Movhpd | Vmovhps | Vmovhpd | Movlhps | Vmovlhps | Punpcklqdq | Vpunpcklqdq
        | Unpcklpd | Vunpcklpd => by_lane(First(low), Second(low)),
        Punpckhqdq | Vpunpckhqdq | Unpckhpd | Vunpckhpd => by_lane(First(high), Second(high)),
        Movhlps | Vmovhlps => by_lane(Second(1), First(1)),
        Movddup | Vmovddup => Some(Second(low)),
        Vpbroadcastq | Vbroadcastsd => Some(Second(0)),
        Pinsrq | Vpinsrq if lane == control & 1 => Some(Second(0)),
        Vinserti128 | Vinsertf128 if lane / 2 == control & 1 => Some(Second(lane & 1)),
        Pinsrq | Vpinsrq | Vinserti128 | Vinsertf128 => Some(First(lane)),
        Pextrq | Vpextrq => Some(Second(control & 1)),
        Shufpd | Vshufpd => {
            let chosen = low + (control >> lane & 1);
            by_lane(First(chosen), Second(chosen))
        }
        Pshufd | Vpshufd | Vpermilps if second == 1 => {
            by_lane(Second(pair(control & 15)?), Second(pair(control >> 4)?))
        }
        Shufps | Vshufps => by_lane(First(pair(control & 15)?), Second(pair(control >> 4)?)),
        Palignr | Vpalignr if control == 8 => by_lane(Second(high), First(low)),
        Paddq | Vpaddq => Some(Pick::Sum),
        Vextracti128 | Vextractf128 => Some(Second(2 * (control & 1) + lane)),
        Pxor | Xorps | Xorpd | Vpxor | Vxorps | Vxorpd
            if instruction.op_register(first) == instruction.op_register(second) =>
        {
            Some(Zero)
        }
        _ => None,
    }
}

/// AVX-512's extra registers and lanes are not tracked.
fn variable(register: Register, lane: u8) -> Option<Variable> {
    let register = register.number() as u8;
    (register < 16 && lane < 4).then_some(Variable::Lane { register, lane })
}

fn lane_size(instruction: &Instruction) -> u8 {
    instruction.memory_size().size().clamp(1, 8) as u8
}

fn class(instruction: &Instruction) -> Class {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Movsd | Vmovsd | Movss | Vmovss | Movupd | Movapd | Movhpd | Movlpd | Vmovupd | Vmovapd => {
            Class::Float
        }
        _ => Class::Vector,
    }
}
