//! Tells an allocator's wrapper from an allocation site, by the code around one call.
//!
//! The runtime asks this on a site's first allocation, so it looks at a few dozen instructions
//! and needs no graph. A wrong answer only groups objects into pools less well.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use lifter::x86::{CALLEE_SAVED, Control, Regs, bit};

/// Wrappers do little after the call: a null test and some accounting.
const BUDGET: usize = 96;

/// Whether the function with this `code` passes on the block that the call before
/// `return_offset` gives it, untouched, without having chosen its size.
pub fn is_wrapper(code: &[u8], return_offset: usize) -> bool {
    returns_untouched(code, return_offset) && !chooses_size(&code[..return_offset])
}

/// Whether the last write to an argument register that could be the size is a constant.
fn chooses_size(before: &[u8]) -> bool {
    let mut constant = [false; 2];
    let mut at_last_call = constant;
    for instruction in Decoder::new(64, before, DecoderOptions::NONE) {
        if let Control::Call | Control::SystemCall = Control::of(&instruction) {
            at_last_call = std::mem::take(&mut constant);
        }
        let written = instruction.op0_register().full_register();
        if let Some(argument) = [Register::RDI, Register::RSI]
            .iter()
            .position(|&r| r == written)
        {
            // calloc(1, size) chooses only the count.
            constant[argument] = instruction.mnemonic() == Mnemonic::Mov
                && instruction.try_immediate(1).is_ok_and(|size| size >= 8);
        }
    }
    at_last_call.contains(&true)
}

/// Where the new block's address is: registers, and one stack slot for unoptimised code.
#[derive(Clone, Copy)]
struct Holders {
    registers: Regs,
    slot: Option<(Register, u64)>,
    /// A second argument has been set for the next call.
    has_more_arguments: bool,
}

impl Holders {
    fn has(self, register: Register) -> bool {
        self.registers & bit(register) != 0
    }

    /// Follows one instruction, and says whether the block is still untouched.
    fn step(&mut self, instruction: &Instruction) -> bool {
        let base = instruction.memory_base();
        let slot = Some((base, instruction.memory_displacement64()));
        let (target, source) = (instruction.op0_register(), instruction.op1_register());
        if self.has(base) || self.has(instruction.memory_index()) {
            return false;
        }
        self.has_more_arguments |= target.full_register() == Register::RSI;
        match (instruction.mnemonic(), instruction.op0_kind()) {
            (Mnemonic::Test | Mnemonic::Cmp | Mnemonic::Push, _) => {}
            (Mnemonic::Mov, OpKind::Memory) if self.has(source) => {
                self.slot = slot;
                return matches!(base, Register::RSP | Register::RBP);
            }
            (Mnemonic::Mov, _)
                if self.has(source)
                    || instruction.op1_kind() == OpKind::Memory && self.slot == slot =>
            {
                self.registers |= bit(target);
            }
            (Mnemonic::Call, _) => {
                // One that gets only the block is mostly `malloc_usable_size`, for the accounts.
                if std::mem::take(&mut self.has_more_arguments) && self.has(Register::RDI) {
                    return false;
                }
                self.registers &= CALLEE_SAVED;
            }
            _ => self.registers &= !bit(target),
        }
        true
    }
}

fn returns_untouched(code: &[u8], return_offset: usize) -> bool {
    let mut decoder = Decoder::new(64, code, DecoderOptions::NONE);
    let start = Holders {
        registers: bit(Register::RAX),
        slot: None,
        has_more_arguments: false,
    };
    // Breadth first, so that a long failure path cannot use up the budget.
    let mut paths = std::collections::VecDeque::from([(return_offset as u64, start)]);
    for _ in 0..BUDGET {
        let Some((at, mut holders)) = paths.pop_front() else {
            break;
        };
        decoder.set_ip(at);
        if decoder.set_position(at as usize).is_err() {
            continue;
        }
        let instruction = decoder.decode();
        if !holders.step(&instruction) {
            return false;
        }
        let (next, target) = (instruction.next_ip(), instruction.near_branch_target());
        match Control::of(&instruction) {
            Control::Return if holders.has(Register::RAX) => return true,
            Control::Next | Control::Call | Control::SystemCall => paths.push_back((next, holders)),
            Control::Jump => paths.push_back((target, holders)),
            Control::Branch => paths.extend([(next, holders), (target, holders)]),
            _ => {}
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::is_wrapper;

    const CALL: &[u8] = &[0xe8, 0, 0, 0, 0];
    const POP_RET: &[u8] = &[0x5a, 0xc3];

    fn check(before: &[u8], after: &[u8]) -> bool {
        is_wrapper(
            &[&[0x50], before, CALL, after, POP_RET].concat(),
            1 + before.len() + CALL.len(),
        )
    }

    #[test]
    fn a_null_test_makes_a_wrapper() {
        // test rax,rax; jnz over; call die
        assert!(check(&[], &[&[0x48, 0x85, 0xc0, 0x75, 5], CALL].concat()));
    }

    #[test]
    fn asking_for_the_size_makes_a_wrapper_and_filling_the_block_does_not() {
        // mov rbx,rax; mov rdi,rax; ...; call; mov rax,rbx
        let call = |more: &[u8]| {
            [
                &[0x48, 0x89, 0xc3, 0x48, 0x89, 0xc7],
                more,
                CALL,
                &[0x48, 0x89, 0xd8],
            ]
            .concat()
        };
        assert!(check(&[], &call(&[])));
        assert!(!check(&[], &call(&[0x48, 0x89, 0xee]))); // mov rsi,rbp
    }

    #[test]
    fn a_store_or_a_constant_size_makes_a_site() {
        assert!(!check(&[], &[0x48, 0x89, 0x18])); // mov [rax],rbx
        assert!(!check(&[0xbf, 24, 0, 0, 0], &[])); // mov edi,24
    }
}
