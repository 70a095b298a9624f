//! Registers, sets of them, and the roles that the System V psABI gives them.

use iced_x86::Register::{self, R8, R9, RAX, RCX, RDI, RDX, RSI};

/// A general register's number.
pub type Reg = u8;
/// A set of general registers.
pub type Regs = u16;
/// A set of the general registers, with the first 16 vector registers above them.
pub(crate) type AnyRegs = u32;

pub const RESULT: Reg = 0;
pub const RSP: Reg = 4;
pub const RBP: Reg = 5;
pub const FIRST_ARGUMENT: Reg = 7;
pub const SECOND_ARGUMENT: Reg = 6;
pub(crate) const ARGUMENT_REGISTERS: [Register; 6] = [RDI, RSI, RDX, RCX, R8, R9];
pub(crate) const RESULT_REGISTERS: [Register; 2] = [RAX, RDX];
/// [`ARGUMENT_REGISTERS`], as a set.
pub const ARGUMENTS: Regs = 0b0000_0011_1100_0110;
/// rbx, rbp and r12 to r15.
pub const CALLEE_SAVED: Regs = 0b1111_0000_0010_1000;
pub(crate) const CALLER_SAVED: AnyRegs = !((CALLEE_SAVED | 1 << RSP) as AnyRegs);

pub fn number(register: Register) -> Option<Reg> {
    register
        .is_gpr()
        .then(|| register.full_register().number() as Reg)
}

pub fn bit(register: Register) -> Regs {
    number(register).map_or(0, |reg| 1 << reg)
}

pub(crate) fn any_bit(register: Register) -> AnyRegs {
    match register.is_vector_register() && register.number() < 16 {
        true => 1 << (16 + register.number()),
        false => bit(register).into(),
    }
}

/// `ah` and its kind, which cannot be encoded beside a register that needs a REX prefix.
pub(crate) fn is_high_byte(register: Register) -> bool {
    (Register::AH..=Register::BH).contains(&register)
}

pub fn has(regs: Regs, reg: Reg) -> bool {
    regs & (1 << reg) != 0
}

pub fn each(mut regs: Regs) -> impl Iterator<Item = Reg> {
    std::iter::from_fn(move || {
        let reg = (regs != 0).then(|| regs.trailing_zeros() as Reg)?;
        regs &= regs - 1;
        Some(reg)
    })
}

/// The low `size` bytes of `reg`.
pub fn sized(reg: Reg, size: usize) -> Register {
    let reg = u32::from(reg);
    match size {
        1 if reg < 4 => Register::AL + reg,
        1 => Register::SPL + (reg - 4),
        2 => Register::AX + reg,
        4 => Register::EAX + reg,
        _ => Register::RAX + reg,
    }
}
