//! Tracks the stack pointer, and decides which stack slots become SSA variables.
//!
//! Offsets are from the return address. A binary does not say where a local ends, so once an
//! address in the frame is taken, everything above it stays in memory.

use std::collections::BTreeMap;

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use crate::Program;
use crate::cfg::Cfg;

/// Each variable costs a word in every block.
const MAX_SLOTS: usize = 256;

/// The offsets in `rsp` and, if it is a frame pointer, `rbp`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stack {
    pub rsp: Option<i32>,
    rbp: Option<i32>,
}

impl Stack {
    pub fn offset_in(self, register: Register) -> Option<i32> {
        match register {
            Register::RSP => self.rsp,
            Register::RBP => self.rbp,
            _ => None,
        }
    }

    /// The offset of the memory operand, leaving out any index.
    pub fn operand_offset(self, instruction: &Instruction) -> Option<i32> {
        let base = self.offset_in(instruction.memory_base())?;
        base.checked_add(instruction.memory_displacement64() as i32)
    }

    pub fn after(self, instruction: &Instruction) -> Stack {
        let moved = |by: i32| self.rsp.and_then(|rsp| rsp.checked_add(by));
        let immediate = instruction.try_immediate(1).ok().map(|it| it as i32);
        let mut next = self;
        match (
            instruction.mnemonic(),
            instruction.op0_register().full_register(),
        ) {
            (Mnemonic::Call | Mnemonic::Cmp | Mnemonic::Test, _) => {}
            (Mnemonic::Leave, _) => {
                next.rsp = self.rbp.map(|rbp| rbp + 8);
                next.rbp = None;
            }
            (Mnemonic::Push, _) => next.rsp = moved(instruction.stack_pointer_increment()),
            (Mnemonic::Add, Register::RSP) => next.rsp = immediate.and_then(moved),
            (Mnemonic::Sub, Register::RSP) => {
                next.rsp = immediate.and_then(|it| moved(it.wrapping_neg()));
            }
            // The true padding is unknown, but slots on the two sides of it never meet.
            (Mnemonic::And, Register::RSP) => next.rsp = moved(-64).map(|rsp| rsp & !63),
            (Mnemonic::Lea, Register::RSP) => next.rsp = self.operand_offset(instruction),
            (Mnemonic::Mov, Register::RSP) => next.rsp = self.offset_in(instruction.op1_register()),
            (_, Register::RSP) => next.rsp = None,
            (Mnemonic::Mov, Register::RBP)
                if instruction.op1_register() == Register::RSP && self.rsp == Some(-8) =>
            {
                next.rbp = self.rsp;
            }
            (_, written) => {
                next.rsp = moved(instruction.stack_pointer_increment());
                next.rbp = self.rbp.filter(|_| written != Register::RBP);
            }
        }
        next
    }
}

pub(crate) struct Frame {
    /// The stack on entry to each block.
    pub at_block: Vec<Stack>,
    /// The offsets of the slots that become variables, sorted.
    pub slots: Vec<i32>,
}

impl Frame {
    pub fn of(program: &Program, cfg: &Cfg) -> Frame {
        let mut at_block = vec![None; cfg.blocks.len()];
        at_block[0] = Some(Stack {
            rsp: Some(0),
            rbp: None,
        });
        let mut uses = Uses::default();
        for (index, block) in cfg.blocks.iter().enumerate() {
            let mut stack = at_block[index].unwrap_or_default();
            for instruction in program.instructions(block.code.clone()) {
                let next = stack.after(&instruction);
                uses.note(&instruction, stack, next);
                stack = next;
            }
            // Compiled code reaches a block with the same stack on every path.
            for &successor in &block.successors {
                at_block[successor as usize].get_or_insert(stack);
            }
        }
        Frame {
            at_block: at_block
                .into_iter()
                .map(Option::unwrap_or_default)
                .collect(),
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
