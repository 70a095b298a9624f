//! A region's control-flow graph, one node for each instruction.

mod discovery;
mod inlined;
mod liveness;
mod loops;
mod outlook;

use std::cell::OnceCell;

use iced_x86::{Instruction, Mnemonic};
use lifter::x86::{Control, Effects, Operand, RSP, Reg, Regs, forms, number};

use crate::declined::Declined;
use crate::program::Program;
pub use discovery::discover;
pub use inlined::Inlined;
use outlook::Outlook;

pub type NodeId = usize;
pub type CloneId = usize;

pub struct Node {
    pub id: NodeId,
    pub instruction: Instruction,
    pub bytes: [u8; 15],
    pub effects: Effects,
    /// The following instruction, and the target of a jump, a branch or a call to a clone. A call
    /// has a following instruction only if the region makes it.
    pub next: Option<NodeId>,
    pub target: Option<NodeId>,
    /// The likely targets of an indirect jump or of a checked call, in order of address.
    pub cases: Vec<NodeId>,
    pub is_checked: bool,
    pub inlined: Option<Inlined>,
    /// Whether it is known to touch a pool that is compressed, or is a system call.
    pub touches: bool,
    pub in_loop: bool,
    /// The instructions on the shortest way round, if the loop is *tight*: short enough for a
    /// conversion in it to matter.
    pub lap: Option<u8>,
    /// The registers that are used on such ways round.
    pub lap_uses: Regs,
    /// Several instructions lead to it.
    pub is_join: bool,
    /// A loop comes back to it from further on.
    pub is_head: bool,
    /// The clone that it is in, if any. A clone's callers are all in the region.
    pub clone: Option<CloneId>,
    pub before: Live,
    pub flags_after: u32,
    /// Why it is left to original code, if it is.
    pub declined: Option<Declined>,
    outlook: OnceCell<Outlook>,
}

impl Node {
    pub fn address(&self) -> u64 {
        self.instruction.ip()
    }

    pub fn emits_nothing(&self) -> bool {
        self.effects.control == Control::Jump
            || self.effects.control == Control::Next && self.instruction.mnemonic() == Mnemonic::Nop
    }

    /// The entries of the clones that it calls.
    pub fn callees(&self) -> impl Iterator<Item = NodeId> {
        let entries = self.target.iter().chain(&self.cases).copied();
        entries.filter(|_| self.effects.control == Control::Call)
    }

    /// The registers that its tight loop uses, or else the rest of the region.
    pub fn loop_uses(&self) -> Regs {
        self.lap.map_or(self.before.used, |_| self.lap_uses)
    }

    pub fn operand(&self) -> Operand {
        (self.effects.operand).expect("only instructions with an operand are translated")
    }

    pub fn base(&self) -> Option<Reg> {
        number(self.instruction.memory_base())
    }

    pub fn index(&self) -> Option<Reg> {
        number(self.instruction.memory_index())
    }

    pub fn displacement(&self) -> i64 {
        forms::displacement(&self.instruction)
    }

    /// Few accesses are asked for theirs, so it is found on demand.
    pub fn outlook(&self, program: &dyn Program) -> &Outlook {
        let find = || Outlook::after(program, &self.instruction, !self.effects.writes);
        self.outlook.get_or_init(find)
    }

    /// The destination, the source and the constant of an instruction that may make a pointer to a
    /// field. Smaller steps go through text, and would give a loop a version for every byte.
    pub fn pointer_step(&self) -> Option<(Reg, Reg, i64)> {
        forms::constant_sum(&self.instruction)
            .filter(|&(to, from, distance)| to != RSP && from != RSP && distance % 8 == 0)
    }
}

/// What the code from some point on may need.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Live {
    pub regs: Regs,
    /// Those of them that are seen to be read, and not only assumed to be at a call or a return.
    pub read: Regs,
    /// Those of `regs` of which only the lowest byte is needed.
    pub low: Regs,
    pub flags: u32,
    /// Registers whose value is the base of a later access.
    pub bases: Regs,
    /// Registers whose value is the index of a later access to a pool.
    pub subscripts: Regs,
    /// Those of the `bases` whose access comes before any call, which no record outlasts.
    pub near: Regs,
    /// Those of the `bases` that a call to a clone comes before.
    pub passed: Regs,
    /// Registers that any later instruction of the region uses.
    pub used: Regs,
    pub touches: bool,
    /// A return follows in a straight line.
    pub epilogue: bool,
}

pub struct Flow {
    pub entries: Vec<NodeId>,
    pub nodes: Vec<Node>,
    pub clones: Vec<Cloned>,
}

pub struct Cloned {
    pub address: u64,
    pub written: Regs,
    /// A caller is seen to use its result, and none its flags.
    pub result_is_used: bool,
}
