//! Gives each machine instruction its meaning in SSA.
//!
//! An instruction is offered to [`integer`], then to [`vector`], and is otherwise [`opaque`]. All
//! three reach registers and memory through [`operands`].

mod call;
mod integer;
mod opaque;
mod operands;
mod vector;

use iced_x86::{Instruction, InstructionInfoFactory};

use super::build::Builder;
use super::frame::Frame;
use super::{Function, Variable};
use crate::functions::Program;
use crate::functions::cfg::{Cfg, Exit};
use crate::x86::{AnyRegs, RESULT_REGISTERS, Stack};
use operands::Place;

/// A jump through a table hands its target to the table's block in the flags, which are dead there.
const SWITCH_TARGET: Variable = Variable::Flags;

struct Translator<'p, 'a> {
    program: &'p Program<'a>,
    ssa: Builder<'a>,
    stack: Stack,
    /// The current instruction's memory operand, once computed.
    place: Option<Place>,
    /// Registers written in this block and not read since: the likely arguments of a call.
    unread: AnyRegs,
    /// How many stack slots have been pushed since the block began or last made a call.
    pushed: usize,
}

impl<'a> Program<'a> {
    /// The SSA form of the function that starts at `entry`.
    pub fn lift(&self, entry: u64) -> Option<Function<'a>> {
        Some(function(self, entry, self.cfg(entry)?))
    }
}

fn function<'a>(program: &Program<'a>, entry: u64, cfg: &Cfg<'a>) -> Function<'a> {
    let Frame { at_block, slots } = Frame::of(program, cfg);
    let mut factory = InstructionInfoFactory::new();
    let mut translator = Translator {
        program,
        ssa: Builder::new(entry, cfg, slots),
        stack: Stack::default(),
        place: None,
        unread: 0,
        pushed: 0,
    };
    // An empty block reports the address of the jump that leads to it.
    let mut reached_from = vec![entry; cfg.blocks.len()];
    for (index, block) in cfg.blocks.iter().enumerate() {
        translator.ssa.block = index as u32;
        translator.ssa.at = reached_from[index];
        translator.stack = at_block[index];
        translator.unread = 0;
        translator.pushed = 0;
        let mut last = Instruction::default();
        for instruction in program.instructions(block.code.clone()) {
            translator.ssa.at = instruction.ip();
            translator.place = None;
            if !translator.integer(&instruction) && !translator.vector(&instruction) {
                translator.opaque(&instruction, &mut factory);
            }
            translator.stack = translator.stack.after(&instruction).framed();
            last = instruction;
        }
        translator.exit(block.exit, &last);
        for &successor in &block.successors {
            reached_from[successor as usize] = translator.ssa.at;
        }
    }
    translator.ssa.finish()
}

impl<'a> Translator<'_, 'a> {
    fn exit(&mut self, exit: Exit<'a>, last: &Instruction) {
        let operands = match exit {
            Exit::Branch => vec![self.condition(last.condition_code())],
            Exit::Jump if last.is_jmp_near_indirect() => {
                let target = self.read(last, 0);
                self.ssa.write(SWITCH_TARGET, target);
                Vec::new()
            }
            Exit::Switch => vec![self.ssa.read(SWITCH_TARGET)],
            Exit::Return | Exit::TailCall(_) => {
                if let Exit::TailCall(callee) = exit {
                    self.call(callee, last, 0);
                }
                RESULT_REGISTERS.map(|it| self.read_register(it)).to_vec()
            }
            Exit::Jump | Exit::Stop => Vec::new(),
        };
        self.ssa.exit_with(operands);
    }
}
