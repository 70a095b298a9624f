//! An instruction as the program has it, and the ways that control goes on from one.

pub mod branches;
pub mod checked;
pub mod clones;
pub mod meter;
pub mod requests;
pub mod routines;

use iced_x86::{Code, Instruction};
use lifter::x86::{Control, number};

use super::machine::{Machine, Path};
use crate::options::Pass;
use crate::output::asm;

/// Goes to the current instruction's original.
pub fn leave(m: &mut Machine) -> Path {
    m.settle();
    jump_out(m, m.node.address())
}

fn jump_out(m: &mut Machine, address: u64) -> Path {
    (m.out).encode(Instruction::with_branch(Code::Jmp_rel32_64, address));
    Path::Ended
}

/// Emits the instruction as the program has it.
pub fn original(m: &mut Machine) -> Path {
    match m.node.effects.control {
        _ if m.node.is_checked => return checked::call(m),
        Control::Call => return call(m),
        Control::Next => {
            m.restore(m.node.effects.inputs());
            m.prepare_flags();
        }
        _ => m.settle(),
    }
    m.snapshot();
    copy(m);
    finish(m)
}

pub fn copy(m: &mut Machine) {
    match &m.node.instruction {
        instruction if instruction.is_ip_rel_memory_operand() => m.out.reencode(instruction),
        instruction => m.out.extend(&m.node.bytes[..instruction.len()]),
    }
}

/// Runs the current instruction, changed to have another operand. For a call or a jump, that is
/// the buffer.
pub fn run_on(m: &mut Machine, instruction: Instruction) -> Path {
    if m.node.effects.control != Control::Next {
        return transfer_through_buffer(m);
    }
    m.prepare_flags();
    m.snapshot();
    m.out.encode(Ok(instruction));
    finish(m)
}

/// Accounts for what the current instruction has written.
pub fn finish(m: &mut Machine) -> Path {
    let (instruction, effects) = (&m.node.instruction, &m.node.effects);
    m.state.overwrite(effects.writes);
    if instruction.code() == Code::Mov_r32_imm32 && m.has(Pass::Arrays) {
        let value = u8::try_from(instruction.immediate32()).ok();
        m.state.constant = (number(instruction.op0_register()).zip(value)).or(m.state.constant);
    }
    if effects.flags_written != 0 {
        (m.state.flags_saved, m.state.tested) = (false, None);
    }
    match effects.control {
        Control::Next => Path::Continues,
        _ => Path::Ended,
    }
}

/// A call runs at its original address, so that the callee sees the return address that
/// unwinders know. Where a patch has overwritten it, that address is pushed by hand.
pub fn call(m: &mut Machine) -> Path {
    if !m.inputs.program.is_patched(m.node.address()) {
        leave(m)
    } else if m.node.instruction.is_call_near() {
        m.settle();
        push_return_address(m);
        jump_out(m, m.node.instruction.near_branch_target())
    } else {
        let callee = checked::destination(m);
        m.out.store(m.out.buffer(0), callee, 8);
        transfer_through_buffer(m)
    }
}

/// Calls or jumps to the address in the buffer, as the current instruction would.
fn transfer_through_buffer(m: &mut Machine) -> Path {
    let buffer = m.out.buffer(0);
    if m.node.is_checked {
        let destination = m.temporary();
        m.out.load(destination, buffer, 8);
        return checked::compare(m, destination);
    }
    m.settle();
    if m.node.effects.control == Control::Call {
        push_return_address(m);
    }
    m.out.encode(Instruction::with1(Code::Jmp_rm64, buffer));
    Path::Ended
}

/// With a real call, so that the CPU mispredicts one return and not every one after it.
fn push_return_address(m: &mut Machine) {
    let pushed = m.out.label();
    m.snapshot();
    asm!(m.out; call =>pushed; int3; =>pushed);
    m.out.address_to_stack(m.node.instruction.next_ip());
}
