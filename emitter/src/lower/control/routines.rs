//! Calls to the runtime's [`Routines`], which need no register and leave the state as it is.
//!
//! [`Routines`]: crate::descriptors::Routines

use lifter::x86::Reg;

use crate::descriptors::{RED_ZONE, at};
use crate::lower::machine::Machine;
use crate::output::asm;

/// What a store of up to 8 bytes is given.
#[derive(Clone, Copy)]
pub enum Value {
    Register(Reg),
    Immediate(i32),
}

/// The snapshot tells the runtime which instruction a sample is of.
fn enter(m: &mut Machine) -> i32 {
    m.free_flags();
    m.snapshot();
    asm!(m.out; lea rsp, [rsp - RED_ZONE]);
    8 * m.node.operand().size.ilog2() as i32
}

/// Loads the operand at `address` into `to`, or if it has over 8 bytes into the buffer.
pub fn load(m: &mut Machine, address: Reg, to: Reg) {
    let routine = at::LOADS + enter(m);
    asm!(m.out; push Rq(address); call QWORD [routine]; pop Rq(to); lea rsp, [rsp + RED_ZONE]);
}

/// Without a `value`, stores the buffer.
pub fn store(m: &mut Machine, address: Reg, value: Option<Value>) {
    let routine = at::STORES + enter(m);
    match value {
        Some(Value::Register(reg)) => asm!(m.out; push Rq(reg)),
        Some(Value::Immediate(number)) => asm!(m.out; push DWORD number),
        None => {}
    }
    let frame = RED_ZONE + if value.is_some() { 16 } else { 8 };
    asm!(m.out; push Rq(address); call QWORD [routine]; lea rsp, [rsp + frame]);
}
