//! What the code after an access does with the registers of its address.
//!
//! That code is mostly beyond a call, and so outside the region.

use iced_x86::{Instruction, Mnemonic, Register};
use lifter::x86::{CALLEE_SAVED, Control, Regs, Walk, bit, forms, has};

use crate::program::Program;

/// How many instructions after an access are looked at.
const REACH: usize = 32;

#[derive(Default)]
pub struct Outlook {
    /// The displacements of the pointers that it loads through the base, after the next call.
    pub after_call: Vec<i64>,
    /// It steps the base or the index on, as a loop over an array does.
    pub steps: bool,
}

impl Outlook {
    /// `kept` are the registers that `access` itself leaves alone.
    pub fn after(program: &dyn Program, access: &Instruction, kept: Regs) -> Self {
        let mut outlook = Self::default();
        let (base, index) = (bit(access.memory_base()), bit(access.memory_index()));
        // Each path has the registers that equal the base, the index, and the calls on it.
        let mut walk = Walk::new(|path: &(Regs, Regs, usize)| path.2);
        walk.later(access.next_ip(), (base & kept, index & kept, 0));
        while walk.steps < REACH
            && let Some((step, (mut bases, index, calls))) = walk.step(program)
        {
            let (instruction, effects) = (&step.instruction, &step.effects);
            let target = bit(instruction.op0_register());
            let by_constant = instruction.op1_register() == Register::None;
            outlook.steps |= match instruction.mnemonic() {
                Mnemonic::Add | Mnemonic::Inc => by_constant && target & (bases | index) != 0,
                Mnemonic::Lea => bit(instruction.memory_base()) & index != 0,
                _ => false,
            };
            if effects.operand.is_some() && bit(instruction.memory_base()) & bases != 0 {
                if calls == 0 {
                    // That access is nearer to the call, and will do the same.
                    bases = 0;
                } else if calls == 1 && is_pointer_load(instruction) {
                    outlook.after_call.push(forms::displacement(instruction));
                }
            }
            let copies = forms::copy(instruction).is_some_and(|(_, from)| has(bases, from));
            let (kept, calls) = match effects.control {
                Control::Call => (CALLEE_SAVED, calls + 1),
                _ => (!effects.writes, calls),
            };
            let (bases, index) = (bases & kept | if copies { target } else { 0 }, index & kept);
            for next in step.successors().filter(|_| bases | index != 0) {
                walk.later(next, (bases, index, calls));
            }
        }
        outlook
    }
}

fn is_pointer_load(it: &Instruction) -> bool {
    let is_move = it.mnemonic() == Mnemonic::Mov && it.op0_register().is_gpr64();
    (is_move || forms::conditional_move(it).is_some()) && bit(it.memory_index()) == 0
}
