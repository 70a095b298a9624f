//! Tracks the stack pointer through a function. Offsets are from its return address.

use iced_x86::{Instruction, Mnemonic, Register};

/// The offsets in `rsp` and, if it is a copy of that, `rbp`.
#[derive(Clone, Copy, Default)]
pub struct Stack {
    pub rsp: Option<i32>,
    pub rbp: Option<i32>,
}

impl Stack {
    pub const ENTRY: Stack = Stack {
        rsp: Some(0),
        rbp: None,
    };

    /// Without an `rbp` that is no frame pointer, but the address of some local.
    pub fn framed(self) -> Stack {
        let rbp = self.rbp.filter(|&rbp| rbp == -8);
        Stack { rbp, ..self }
    }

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
            (Mnemonic::Mov, Register::RBP) if instruction.op1_register() == Register::RSP => {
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
