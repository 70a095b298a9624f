//! How a call reaches another module: through a slot of the GOT, and mostly by a stub in the PLT.

use iced_x86::{Code, Instruction};

use crate::x86::{Text, decode};

/// The slot that an indirect call or jump takes its destination from, if its place is fixed.
pub fn slot_of(transfer: &Instruction) -> Option<u64> {
    (transfer.is_ip_rel_memory_operand()).then(|| transfer.ip_rel_memory_address())
}

/// The slot that the code at `address` jumps through, if it is a stub.
pub fn slot_of_stub(text: &(impl Text + ?Sized), address: u64) -> Option<u64> {
    let mut first = decode(text, address).0;
    if first.code() == Code::Endbr64 {
        first = decode(text, first.next_ip()).0;
    }
    slot_of(&first).filter(|_| first.is_jmp_near_indirect())
}
