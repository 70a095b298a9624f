//! Where calls go. This needs only a file's image, and none of its functions.

use iced_x86::{Formatter, Instruction, OpKind};

use crate::elf::image::{Image, Pointer};
use crate::elf::plt;
use crate::x86;

/// Where a call goes, after looking through the PLT and the GOT.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Callee<'a> {
    Function(u64),
    Import(&'a str),
    Indirect,
}

impl<'a> Callee<'a> {
    /// What runs when `address` is called: the function there, or the one a PLT stub jumps to.
    pub fn at(image: &Image<'a>, address: u64) -> Self {
        if !image.is_code(address) {
            return Callee::Indirect;
        }
        match Self::through(image, plt::slot_of_stub(image, address)) {
            Callee::Indirect => Callee::Function(address),
            callee => callee,
        }
    }

    /// Where a call or an indirect jump goes.
    pub(crate) fn of(image: &Image<'a>, instruction: &Instruction) -> Self {
        match instruction.op0_kind() {
            OpKind::NearBranch64 => Self::at(image, instruction.near_branch_target()),
            _ => Self::through(image, plt::slot_of(instruction)),
        }
    }

    fn through(image: &Image<'a>, slot: Option<u64>) -> Self {
        match slot.and_then(|slot| image.fixed_pointer_at(slot)) {
            Some(Pointer::Import(name)) => Callee::Import(name),
            Some(Pointer::Local(address)) if image.is_code(address) => Callee::Function(address),
            _ => Callee::Indirect,
        }
    }

    /// Its symbol, if it has one.
    pub fn name(self, image: &Image<'a>) -> Option<&'a str> {
        match self {
            Callee::Function(address) => image.symbol(address),
            Callee::Import(name) => Some(name),
            Callee::Indirect => None,
        }
    }
}

/// The instruction at `address`, in Intel syntax, with the name of what it calls.
pub fn disassemble(image: &Image, address: u64) -> String {
    let instruction = x86::decode(image, address).0;
    let mut formatter = x86::formatter();
    (formatter.options_mut()).set_space_after_operand_separator(true);
    let mut text = String::new();
    formatter.format(&instruction, &mut text);
    match Callee::of(image, &instruction).name(image) {
        Some(name) => format!("{text} <{}>", name.escape_debug()),
        None => text,
    }
}
