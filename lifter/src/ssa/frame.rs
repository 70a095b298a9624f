//! Decides which stack slots become SSA variables.
//!
//! Offsets are from the return address. A binary does not say where a local ends, so once an
//! address in the frame is taken, everything above it stays in memory.

use std::collections::BTreeMap;

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use crate::functions::Program;
use crate::functions::cfg::Cfg;
use crate::x86::Stack;

/// Each variable costs a word in every block.
const MAX_SLOTS: usize = 256;

pub(crate) struct Frame {
    /// The stack on entry to each block.
    pub at_block: Vec<Stack>,
    /// The offsets of the slots that become variables, sorted.
    pub slots: Vec<i32>,
}

impl Frame {
    pub fn of(program: &Program, cfg: &Cfg) -> Frame {
        let mut at_block = vec![None; cfg.blocks.len()];
        at_block[0] = Some(Stack::ENTRY);
        let mut uses = Uses::default();
        for (index, block) in cfg.blocks.iter().enumerate() {
            let mut stack = at_block[index].unwrap_or_default();
            for instruction in program.instructions(block.code.clone()) {
                let next = stack.after(&instruction).framed();
                uses.note(&instruction, stack, next);
                stack = next;
            }
            // Compiled code reaches a block with the same stack on every path.
            for &successor in &block.successors {
                at_block[successor as usize].get_or_insert(stack);
            }
        }
        Frame {
            at_block: at_block.iter().map(|it| it.unwrap_or_default()).collect(),
            slots: uses.private_slots(),
        }
    }
}

#[derive(Default)]
struct Uses {
    /// The widest access at each offset.
    accesses: BTreeMap<i64, i64>,
    taken: Vec<i32>,
}

impl Uses {
    fn note(&mut self, instruction: &Instruction, before: Stack, after: Stack) {
        match instruction.mnemonic() {
            Mnemonic::Push => self.access(after.rsp, 8),
            Mnemonic::Pop => self.access(before.rsp, 8),
            _ => {}
        }
        let sets_up_frame = instruction.op0_register() == Register::RSP
            || instruction.op0_register() == Register::RBP && after.rbp.is_some();
        if sets_up_frame || instruction.code() == Code::Nop_rm32 {
            return;
        }
        for operand in 0..instruction.op_count() {
            match instruction.op_kind(operand) {
                OpKind::Register if operand > 0 => {
                    self.taken
                        .extend(before.offset_in(instruction.op_register(operand)));
                }
                OpKind::Memory => {
                    let offset = before.operand_offset(instruction);
                    let size = instruction.memory_size().size();
                    if size == 0 || size > 64 || instruction.memory_index() != Register::None {
                        self.taken.extend(offset);
                    } else {
                        self.access(offset, size as i64);
                    }
                }
                _ => {}
            }
        }
    }

    fn access(&mut self, offset: Option<i32>, size: i64) {
        let Some(offset) = offset else { return };
        for lane in (0..size).step_by(8) {
            let widest = self.accesses.entry(i64::from(offset) + lane).or_default();
            *widest = (size - lane).min(8).max(*widest);
        }
    }

    fn private_slots(&self) -> Vec<i32> {
        // The return address separates the locals from the arguments.
        let lowest_taken = |side: bool| self.taken.iter().filter(|&&it| (it >= 0) == side).min();
        let limits = [false, true].map(|side| lowest_taken(side).map_or(i32::MAX, |&it| it));
        let mut slots = Vec::new();
        let mut covered = i64::MIN;
        let mut accesses = self.accesses.iter().peekable();
        while let Some((&offset, &size)) = accesses.next() {
            let end = offset + size;
            let alone = covered <= offset && accesses.peek().is_none_or(|next| *next.0 >= end);
            if alone && end <= limits[usize::from(offset >= 0)].into() {
                slots.push(offset as i32);
            }
            covered = covered.max(end);
        }
        slots.truncate(MAX_SLOTS);
        slots
    }
}
