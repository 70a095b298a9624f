//! Reads and writes of general registers and memory, with private stack slots as variables.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::Translator;
use crate::elf::image::Pointer;
use crate::ssa::{Access, Class, Op, Value, Variable};
use crate::x86::{any_bit, is_high_byte};

/// A memory operand.
#[derive(Clone, Copy)]
pub enum Place {
    Frame(i32),
    At(Value),
}

impl Translator<'_, '_> {
    pub fn constant(&mut self, number: i64) -> Value {
        self.ssa.push(Op::Const(number), 8, &[])
    }

    pub fn read_register(&mut self, register: Register) -> Value {
        if let Some(offset) = self.stack.offset_in(register) {
            return self.ssa.push(Op::Frame(offset), 8, &[]);
        }
        self.unread &= !any_bit(register);
        let whole = self.ssa.read(Variable::Register(register.full_register()));
        if is_high_byte(register) {
            let eight = self.constant(8);
            return self.ssa.push(Op::Shr, 2, &[whole, eight]);
        }
        whole
    }

    /// The part of `value` that fits in `size` bytes.
    pub fn truncate(&mut self, value: Value, size: u8) -> Value {
        let inst = self.ssa.inst(value);
        match inst.op {
            _ if size >= 8 => value,
            Op::Const(number) => self.constant(number & ((1 << (8 * size)) - 1)),
            _ if inst.size <= size && inst.op != Op::SignExtend => value,
            _ => self.ssa.push(Op::ZeroExtend, size, &[value]),
        }
    }

    pub fn write_register(&mut self, register: Register, value: Value) {
        let variable = Variable::Register(register.full_register());
        let size = register.size() as u8;
        let mut value = self.truncate(value, size);
        if size < 4 {
            // A write of 8 or 16 bits keeps the rest of the register.
            let shift = if is_high_byte(register) { 8 } else { 0 };
            if shift != 0 {
                let eight = self.constant(shift);
                value = self.ssa.push(Op::Shl, 2, &[value, eight]);
            }
            let old = self.ssa.read(variable);
            if self.ssa.inst(old).op != Op::Const(0) {
                let mask = self.constant(!(((1 << (8 * size)) - 1) << shift));
                let kept = self.ssa.push(Op::And, 8, &[old, mask]);
                value = self.ssa.push(Op::Or, 8, &[kept, value]);
            }
        }
        self.unread |= any_bit(register);
        self.ssa.write(variable, value);
    }

    pub fn address(&mut self, instruction: &Instruction) -> Value {
        let displacement = instruction.memory_displacement64();
        if instruction.is_ip_rel_memory_operand() {
            return self.ssa.push(Op::Address(displacement), 8, &[]);
        }
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let in_frame = self.stack.operand_offset(instruction);
        let mut parts = [None; 4];
        parts[0] = match in_frame {
            Some(offset) => Some(self.ssa.push(Op::Frame(offset), 8, &[])),
            None => base.is_gpr().then(|| self.read_register(base)),
        };
        if index.is_gpr() {
            let mut scaled = self.read_register(index);
            if instruction.memory_index_scale() > 1 {
                let scale = self.constant(instruction.memory_index_scale().into());
                scaled = self.ssa.push(Op::Mul, 8, &[scaled, scale]);
            }
            parts[1] = Some(scaled);
        }
        if in_frame.is_none() && displacement != 0 {
            parts[2] = Some(self.constant(displacement as i64));
        }
        if matches!(instruction.segment_prefix(), Register::FS | Register::GS) {
            let op = Op::Opaque {
                mnemonic: Mnemonic::Rdfsbase,
                float: false,
            };
            parts[3] = Some(self.ssa.push(op, 8, &[]));
        }
        let sum = parts.into_iter().flatten();
        (sum.reduce(|sum, part| self.ssa.push(Op::Add, 8, &[sum, part])))
            .unwrap_or_else(|| self.constant(0))
    }

    pub fn place(&mut self, instruction: &Instruction) -> Place {
        let place = match (self.place, self.stack.operand_offset(instruction)) {
            (Some(known), _) => known,
            (None, Some(offset)) if instruction.memory_index() == Register::None => {
                Place::Frame(offset)
            }
            _ => Place::At(self.address(instruction)),
        };
        *self.place.insert(place)
    }

    /// The variable that stands for a lane of a place, or else the place's address.
    fn locate(&mut self, place: Place, lane_offset: u8) -> Result<Variable, Value> {
        match place {
            Place::At(address) => Err(address),
            Place::Frame(offset) => (self.ssa.slot(offset.wrapping_add(lane_offset.into())))
                .ok_or_else(|| self.ssa.push(Op::Frame(offset), 8, &[])),
        }
    }

    pub fn load(&mut self, place: Place, lane_offset: u8, size: u8, class: Class) -> Value {
        match self.locate(place, lane_offset) {
            Ok(slot) => {
                let value = self.ssa.read(slot);
                self.truncate(value, size)
            }
            Err(address) => {
                let access = Access { class, lane_offset };
                let fixed = match self.ssa.inst(address).op {
                    Op::Address(slot) if size == 8 && lane_offset == 0 => {
                        self.program.image().fixed_pointer_at(slot)
                    }
                    _ => None,
                };
                match fixed {
                    Some(Pointer::Local(target)) => self.ssa.push(Op::Address(target), 8, &[]),
                    Some(Pointer::Import(name)) => self.ssa.push(Op::Import(name), 8, &[]),
                    None => self.ssa.push(Op::Load(access), size, &[address]),
                }
            }
        }
    }

    pub fn store(&mut self, place: Place, lane_offset: u8, size: u8, class: Class, value: Value) {
        match self.locate(place, lane_offset) {
            Ok(slot) => self.ssa.write(slot, value),
            Err(address) => {
                let store = Op::Store(Access { class, lane_offset });
                self.ssa.push(store, size, &[address, value]);
            }
        }
    }

    /// A general register, immediate or memory operand.
    pub fn read(&mut self, instruction: &Instruction, operand: u32) -> Value {
        match instruction.op_kind(operand) {
            OpKind::Register => self.read_register(instruction.op_register(operand)),
            OpKind::Memory => {
                let place = self.place(instruction);
                self.load(place, 0, size_of(instruction, operand), Class::Integer)
            }
            OpKind::Immediate32 => self.constant((instruction.immediate32() as i32).into()),
            _ => self.constant(instruction.try_immediate(operand).unwrap_or(0) as i64),
        }
    }

    pub fn write(&mut self, instruction: &Instruction, operand: u32, value: Value) {
        if instruction.op_kind(operand) == OpKind::Register {
            self.write_register(instruction.op_register(operand), value);
        } else {
            let (place, size) = (self.place(instruction), size_of(instruction, operand));
            self.store(place, 0, size, Class::Integer, value);
        }
    }
}

/// The size of a general register or memory operand.
pub fn size_of(instruction: &Instruction, operand: u32) -> u8 {
    match instruction.op_kind(operand) {
        OpKind::Register => instruction.op_register(operand).size(),
        _ => instruction.memory_size().size(),
    }
    .clamp(1, 8) as u8
}
