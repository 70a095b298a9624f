//! Sets of registers, and those that the System V calling convention gives a role.

use std::ops::{BitAnd, BitOrAssign};

use iced_x86::Register;

pub(crate) const ARGUMENT_REGISTERS: [Register; 6] = [
    Register::RDI,
    Register::RSI,
    Register::RDX,
    Register::RCX,
    Register::R8,
    Register::R9,
];
pub(crate) const RESULT_REGISTERS: [Register; 2] = [Register::RAX, Register::RDX];

/// A set of the 16 general and the first 16 vector registers.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Registers(u32);

impl Registers {
    /// `rax`, `rcx`, `rdx`, `rsi`, `rdi`, `r8` to `r11`, and every vector register.
    pub const CALLER_SAVED: Registers = Registers(0xffff_0fc7);

    pub fn of(register: Register) -> Registers {
        let number = register.full_register().number();
        match register {
            _ if register.is_gpr() => Registers(1 << number),
            _ if register.is_vector_register() && number < 16 => Registers(1 << (16 + number)),
            _ => Registers(0),
        }
    }

    pub fn contains(self, register: Register) -> bool {
        self.0 & Registers::of(register).0 != 0
    }

    pub fn remove(&mut self, register: Register) {
        self.0 &= !Registers::of(register).0;
    }
}

impl BitAnd for Registers {
    type Output = Registers;

    fn bitand(self, other: Registers) -> Registers {
        Registers(self.0 & other.0)
    }
}

impl BitOrAssign for Registers {
    fn bitor_assign(&mut self, other: Registers) {
        self.0 |= other.0;
    }
}
