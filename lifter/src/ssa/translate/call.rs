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
            let slot = (self.stack.rsp)
                .and_then(|rsp| self.ssa.slot(rsp.wrapping_add(8 * position as i32)));
            // Unoptimised clang moves its stack arguments into place; others push them.
            let is_argument = position < self.pushed || prepared == 6;
            operands.push(match slot {
                Some(slot) if is_argument && length != 0 => self.ssa.read(slot),
                _ => undefined,
            });
        }
        operands.extend(target);
        let op = Op::Call(Call {
            callee,
            length,
            prepared,
        });
        let call = self.ssa.push(op, 8, &operands);

        let clobbers = self.program.clobbers(callee);
        self.ssa.write(Variable::Flags, undefined);
        let mut clobber = |variable, is_result: bool| {
            let result = is_result.then(|| self.ssa.push(Op::Result(variable), 8, &[call]));
            self.ssa.write(variable, result.unwrap_or(undefined));
        };
        for register in 0..16u8 {
            let general = Register::RAX + u32::from(register);
            if clobbers & any_bit(general) != 0 {
                clobber(
                    Variable::Register(general),
                    RESULT_REGISTERS.contains(&general),
                );
            }
            if clobbers & any_bit(Register::XMM0 + u32::from(register)) != 0 {
                for lane in 0..4 {
                    clobber(Variable::Lane { register, lane }, register < 2 && lane == 0);
                }
            }
        }
        self.unread = 0;
        self.pushed = 0;
    }
}
