//! Calls. A binary does not say how many arguments one takes, so each gets all that it might.

use iced_x86::{Instruction, Register};

use super::Translator;
use crate::functions::cfg::Callee;
use crate::ssa::{ARGUMENTS, Call, Op, STACK_ARGUMENTS, Variable};
use crate::x86::{ARGUMENT_REGISTERS, RESULT_REGISTERS, any_bit};

impl<'a> Translator<'_, 'a> {
    /// `length` is 0 for a tail call.
    pub fn call(&mut self, callee: Callee<'a>, instruction: &Instruction, length: u8) {
        let target = (callee == Callee::Indirect).then(|| match instruction.op_count() {
            0 => self.ssa.push(Op::Undefined, 8, &[]),
            _ => self.read(instruction, 0),
        });
        let prepared = ARGUMENT_REGISTERS
            .iter()
            .rposition(|&it| self.unread & any_bit(it) != 0);
        let prepared = prepared.map_or(0, |last| last as u8 + 1);
        let undefined = self.ssa.push(Op::Undefined, 8, &[]);
        let mut operands = Vec::with_capacity(ARGUMENTS + 1);
        operands.extend(ARGUMENT_REGISTERS.map(|register| self.read_register(register)));
        for position in 0..STACK_ARGUMENTS {
            let offset = self
                .stack
                .rsp
                .map(|rsp| rsp.wrapping_add(8 * position as i32));
            let slot = offset.and_then(|offset| self.ssa.slot(offset));
            // Unoptimised clang moves its stack arguments into place; others push them.
            let is_argument = position < self.pushed || prepared == 6;
            operands.push(match slot {
                Some(slot) if is_argument && length != 0 => self.ssa.read(slot),
                _ => undefined,
            });
        }
        operands.extend(target);
        let call = self.ssa.push(
            Op::Call(Call {
                callee,
                length,
                prepared,
            }),
            8,
            &operands,
        );

        let clobbers = self.program.clobbers(callee);
        self.ssa.write(Variable::Flags, undefined);
        for number in 0..16u8 {
            let register = Register::RAX + u32::from(number);
            if clobbers & any_bit(register) != 0 {
                let variable = Variable::Register(register);
                let value = match RESULT_REGISTERS.contains(&register) {
                    true => self.ssa.push(Op::Result(variable), 8, &[call]),
                    false => undefined,
                };
                self.ssa.write(variable, value);
            }
            if clobbers & any_bit(Register::XMM0 + u32::from(number)) != 0 {
                for lane in 0..4 {
                    let variable = Variable::Lane {
                        register: number,
                        lane,
                    };
                    let value = match number < 2 && lane == 0 {
                        true => self.ssa.push(Op::Result(variable), 8, &[call]),
                        false => undefined,
                    };
                    self.ssa.write(variable, value);
                }
            }
        }
        self.unread = 0;
        self.pushed = 0;
    }
}
