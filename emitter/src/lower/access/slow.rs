//! The slow path, which can do any instruction at any offset of any pool: the runtime fills the
//! buffer, the instruction runs on it, and the runtime stores it.

use std::mem::offset_of;

use iced_x86::{Code, Instruction};
use lifter::x86::forms;

use super::shape::Access;
use crate::declined::Declined;
use crate::descriptors::{Request, Scratch};
use crate::lower::control::{self, requests};
use crate::lower::machine::{Machine, Path};

const MASK: usize = offset_of!(Scratch, mask);

pub fn access(m: &mut Machine, why: Declined) -> Path {
    m.out.decline(m.node.address(), why);
    m.restore(m.node.effects.address);
    m.free_flags();
    let address = m.temporary();
    let hidden = m.cold(move |m| {
        // It tells the runtime which instruction a sample is of.
        m.snapshot();
        m.effective_address(address, 0);
        m.out.save(offset_of!(Scratch, address), address);
        m.settle();
        through_buffer(m)
    });
    m.effective_address(address, 0);
    requests::jump_if_hidden(m, address, hidden);
    control::original(m)
}

fn through_buffer(m: &mut Machine) -> Path {
    let (instruction, operand) = (Access::of(m).unlocked(), m.node.operand());
    let size = operand.size as u8;
    let byte_mask = forms::is_byte_masked_store(&instruction);
    if byte_mask {
        // Such a store needs nothing fetched.
        let (to, mask) = (m.out.scratch(MASK), instruction.op_mask());
        (m.out).encode(Instruction::with2(Code::VEX_Kmovq_m64_kr, to, mask));
    } else if operand.reads || operand.masked {
        requests::request(m, Request::Fetch(size), instruction.ip());
    }
    let path = control::run_on(m, forms::with_memory(instruction, m.out.buffer(0)));
    let commit = match (byte_mask, operand.masked) {
        _ if !operand.writes => return path,
        (true, _) => Request::CommitMasked(size),
        (_, true) => Request::CommitChanges(size),
        _ => Request::Commit(size),
    };
    requests::request(m, commit, instruction.next_ip());
    path
}
