//! Requests to the runtime, and system calls.

use dynasmrt::DynamicLabel;
use lifter::x86::Reg;

use crate::descriptors::{ARENA_START, HELPER_FRAME, MAX_POOLS, Request, SLOT_BITS, at};
use crate::lower::machine::{Machine, Path};
use crate::output::asm;

/// Calls the runtime, in the original program's state. The original instruction's address
/// goes with the request, so that an unwinder can get from the runtime to the program.
pub fn request(m: &mut Machine, request: Request, resume: u64) {
    m.results.are_unsafe |= m.node.clone.is_some();
    asm!(m.out; lea rsp, [rsp - HELPER_FRAME]);
    m.out.address_to_stack(resume);
    asm!(m.out
        ; mov DWORD [rsp + 8], request.bits()
        ; call QWORD [at::HELPER]
        ; lea rsp, [rsp + HELPER_FRAME]
    );
}

/// Compares with zero whether the address in `reg`, which is lost, is in a hidden pool.
fn test_hidden(m: &mut Machine, reg: Reg, in_no_pool: DynamicLabel) {
    asm!(m.out
        ; shr Rq(reg), SLOT_BITS as i8
        ; sub Rd(reg), (ARENA_START >> SLOT_BITS) as i32
        ; cmp Rd(reg), MAX_POOLS as i32
        ; jae =>in_no_pool
        ; cmp BYTE [Rq(reg) + at::HIDDEN], 0
    );
}

pub fn jump_if_hidden(m: &mut Machine, reg: Reg, hidden: DynamicLabel) {
    let elsewhere = m.out.label();
    test_hidden(m, reg, elsewhere);
    asm!(m.out; jne =>hidden; =>elsewhere);
}

pub fn jump_unless_hidden(m: &mut Machine, reg: Reg, elsewhere: DynamicLabel) {
    test_hidden(m, reg, elsewhere);
    asm!(m.out; je =>elsewhere);
}

/// The call itself is made from here, where a signal or a new thread finds nothing of the
/// runtime on the stack. `syscall` overwrites `rcx`, so that can carry the runtime's answer.
pub fn system_call(m: &mut Machine) -> Path {
    let (call, native, done) = (m.node, m.out.label(), m.out.label());
    m.settle();
    request(m, Request::SystemCall, call.address());
    asm!(m.out; jrcxz =>native; jmp =>done; =>native);
    m.boundary();
    asm!(m.out; syscall);
    // A signal that has interrupted the call is handled here, at the following instruction.
    m.node = (m.inputs).node(call.next.expect("a system call has a next instruction"));
    m.boundary();
    request(m, Request::Returned, m.node.address());
    asm!(m.out; =>done);
    Path::Goes(m.node.id)
}
