//! Any other instruction: one value, made from all that it reads, goes to all that it writes.

use iced_x86::{Instruction, InstructionInfoFactory, MemorySize, OpAccess, OpKind};

use super::Translator;
use crate::ssa::{Class, Op, Variable};
use crate::x86::{may_write, needs_value};

impl Translator<'_, '_> {
    pub fn opaque(&mut self, instruction: &Instruction, factory: &mut InstructionInfoFactory) {
        let info = factory.info(instruction);
        let float = is_float(instruction.memory_size());
        let class = match instruction.memory_size() {
            _ if float => Class::Float,
            size if size.size() > 8 => Class::Vector,
            _ => Class::Integer,
        };
        let memory = (0..instruction.op_count())
            .find(|&operand| instruction.op_kind(operand) == OpKind::Memory)
            .map_or(OpAccess::None, |operand| info.op_access(operand));
        let bytes = instruction.memory_size().size().min(64) as u8;
        let lanes = (0..bytes).step_by(8).map(|at| (at, (bytes - at).min(8)));
        let registers = |wanted: fn(OpAccess) -> bool| {
            let used = info.used_registers().iter();
            used.filter(move |it| wanted(it.access()))
                .map(|it| it.register())
        };

        let mut inputs = Vec::new();
        if needs_value(memory) {
            let place = self.place(instruction);
            inputs.extend(
                lanes
                    .clone()
                    .map(|(at, size)| self.load(place, at, size, class)),
            );
        }
        let is_operand = |register| {
            (0..instruction.op_count()).any(|it| instruction.op_register(it) == register)
        };
        let addresses = [instruction.memory_base(), instruction.memory_index()];
        for register in registers(needs_value) {
            if register.is_gpr() && (is_operand(register) || !addresses.contains(&register)) {
                inputs.push(self.read_register(register));
            } else if register.is_vector_register() {
                // Scalar arithmetic only passes the upper lanes along.
                let is_scalar = float && bytes <= 8;
                let count = if is_scalar { 1 } else { register.size() / 8 };
                inputs.extend((0..count as u8).map(|lane| self.read_lane(register, lane)));
            }
        }
        if instruction.rflags_read() != 0 {
            inputs.push(self.ssa.read(Variable::Flags));
        }
        // A store's address is computed before the operation, as a load's is.
        if may_write(memory) {
            self.place(instruction);
        }

        let mnemonic = instruction.mnemonic();
        let result = self.ssa.push(Op::Opaque { mnemonic, float }, 8, &inputs);
        if may_write(memory) {
            let place = self.place(instruction);
            lanes.for_each(|(at, size)| self.store(place, at, size, class, result));
        }
        for register in registers(may_write) {
            if register.is_gpr() {
                self.write_register(register, result);
            } else if register.is_vector_register() {
                (0..register.size() as u8 / 8)
                    .for_each(|lane| self.write_lane(register, lane, result));
            }
        }
        if instruction.rflags_modified() != 0 {
            self.ssa.write(Variable::Flags, result);
        }
    }
}

fn is_float(size: MemorySize) -> bool {
    use MemorySize::{Float16, Float32, Float64, Float80};
    matches!(size.element_type(), Float16 | Float32 | Float64 | Float80)
}
