//! The SSA form.
//!
//! Registers, the flags and private stack slots are variables, which lifting turns into values of
//! at most 64 bits. A vector register is four such lanes, so a pointer keeps its identity through
//! SSE and AVX moves. Memory is not in SSA: every other access is a [`Op::Load`] or a [`Op::Store`].
//! Only moves, address arithmetic, compares and control flow have exact meaning; any other
//! instruction is an [`Op::Opaque`] of what it reads.

mod build;
mod frame;
pub(crate) mod text;
mod translate;
pub(crate) mod verify;

use std::ops::{Index, Range};

use iced_x86::{ConditionCode, Mnemonic, Register};

use crate::functions::cfg::{Callee, Exit};
use crate::x86::ARGUMENT_REGISTERS;

/// A call's operands are the six argument registers, then this many stack slots.
pub const STACK_ARGUMENTS: usize = 4;
pub const ARGUMENTS: usize = 6 + STACK_ARGUMENTS;

/// The result of the instruction at this position in [`Function::insts`], printed as `v12`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(pub u32);

impl Value {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variable {
    /// A 64-bit general register.
    Register(Register),
    Flags,
    /// Eight bytes of a vector register.
    Lane {
        register: u8,
        lane: u8,
    },
    /// A stack slot whose address is never taken, by its offset from the return address.
    Slot(i32),
}

impl Variable {
    /// Which integer argument this holds on entry.
    pub fn argument(self) -> Option<usize> {
        match self {
            Variable::Register(register) => {
                ARGUMENT_REGISTERS.iter().position(|&it| it == register)
            }
            Variable::Slot(offset) if offset > 0 && offset % 8 == 0 => {
                Some(5 + offset as usize / 8).filter(|&position| position < ARGUMENTS)
            }
            _ => None,
        }
    }
}

/// How an instruction treats the bytes that it loads or stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Integer,
    Float,
    /// One lane of a vector move, which says nothing about what the bytes are.
    Vector,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub class: Class,
    /// Where these bytes start in the instruction's memory operand. A wide operand is accessed
    /// in lanes of eight bytes, all with the same address value.
    pub lane_offset: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op<'a> {
    /// What the variable held when the function was called.
    Entry(Variable),
    /// One operand for each predecessor of the block, in order.
    Phi(Variable),
    /// What a call leaves in a register that carries no result.
    Undefined,
    Const(i64),
    /// A link-time address in this file.
    Address(u64),
    /// The address of a symbol of another module.
    Import(&'a str),
    /// A stack address, by its offset from the return address.
    Frame(i32),
    Add,
    Sub,
    Mul,
    And,
    Or,
    Xor,
    Shl,
    Shr,
    Sar,
    /// The operand's low bytes, as many as the instruction's size, extended to 64 bits.
    ZeroExtend,
    SignExtend,
    /// The flags after subtracting the second operand from the first.
    Compare,
    /// The flags after the operation that produced the operand.
    FlagsOf,
    /// 1 if the condition holds of the flags, else 0.
    Condition(ConditionCode),
    /// The second operand if the first is 1, else the third.
    Select,
    /// Operand: the address.
    Load(Access),
    /// Operands: the address and the value.
    Store(Access),
    /// `rep movs`. Operands: destination, source, and the count of elements of the size.
    Copy,
    /// `rep stos`. Operands: destination, value, count.
    Fill,
    /// Operands: [`ARGUMENTS`] possible arguments, then the target if the call is indirect.
    Call(Call<'a>),
    /// What the call that is the operand leaves in this variable.
    Result(Variable),
    /// Any other instruction. Operands: everything that it reads.
    Opaque {
        mnemonic: Mnemonic,
        float: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call<'a> {
    pub callee: Callee<'a>,
    /// The call's length in bytes, or 0 for a tail call, which has no return address.
    pub length: u8,
    /// How many arguments the code just before the call sets up. The callee may take more.
    pub prepared: u8,
}

impl Op<'_> {
    /// The operation's name in the text form, and its number of operands if that is fixed.
    pub fn signature(&self) -> (&'static str, Option<usize>) {
        match self {
            Op::Entry(_) => ("entry", Some(0)),
            Op::Phi(_) => ("phi", None),
            Op::Undefined => ("undefined", Some(0)),
            Op::Const(_) => ("const", Some(0)),
            Op::Address(_) => ("address", Some(0)),
            Op::Import(_) => ("import", Some(0)),
            Op::Frame(_) => ("frame", Some(0)),
            Op::Add => ("add", Some(2)),
            Op::Sub => ("sub", Some(2)),
            Op::Mul => ("mul", Some(2)),
            Op::And => ("and", Some(2)),
            Op::Or => ("or", Some(2)),
            Op::Xor => ("xor", Some(2)),
            Op::Shl => ("shl", Some(2)),
            Op::Shr => ("shr", Some(2)),
            Op::Sar => ("sar", Some(2)),
            Op::ZeroExtend => ("zext", Some(1)),
            Op::SignExtend => ("sext", Some(1)),
            Op::Compare => ("compare", Some(2)),
            Op::FlagsOf => ("flags", Some(1)),
            Op::Condition(_) => ("condition", Some(1)),
            Op::Select => ("select", Some(3)),
            Op::Load(_) => ("load", Some(1)),
            Op::Store(_) => ("store", Some(2)),
            Op::Copy => ("copy", Some(3)),
            Op::Fill => ("fill", Some(3)),
            Op::Call(call) => {
                let target = usize::from(call.callee == Callee::Indirect);
                let name = if call.length == 0 { "tailcall" } else { "call" };
                (name, Some(ARGUMENTS + target))
            }
            Op::Result(_) => ("result", Some(1)),
            Op::Opaque { .. } => ("opaque", None),
        }
    }

    /// Whether the operation matters even if nothing uses its value.
    pub fn has_effect(&self) -> bool {
        matches!(
            self,
            Op::Load(_) | Op::Store(_) | Op::Copy | Op::Fill | Op::Call(_) | Op::Opaque { .. }
        )
    }

    pub fn has_value(&self) -> bool {
        !matches!(self, Op::Store(_) | Op::Copy | Op::Fill)
    }
}

#[derive(Clone, Debug)]
pub struct Inst<'a> {
    pub op: Op<'a>,
    /// The bytes that it works on. Arithmetic narrower than 8 is zero-extended.
    pub size: u8,
    /// The machine instruction that it came from.
    pub at: u64,
    /// Positions in [`Function::operands`].
    pub operands: Range<u32>,
}

/// Printed as `b3`, by its position in [`Function::blocks`].
#[derive(Clone, Debug)]
pub struct Block<'a> {
    pub code: Range<u64>,
    /// Positions in [`Function::insts`], phis first.
    pub insts: Range<u32>,
    pub exit: Exit<'a>,
    /// A branch's condition, a switch's target, or the `rax` and `rdx` of a return or tail call.
    pub exit_operands: Vec<Value>,
    pub predecessors: Vec<u32>,
    pub successors: Vec<u32>,
}

/// Blocks are in reverse postorder, so only a phi can have an operand that comes after it.
#[derive(Clone, Debug)]
pub struct Function<'a> {
    pub entry: u64,
    pub blocks: Vec<Block<'a>>,
    pub insts: Vec<Inst<'a>>,
    pub operands: Vec<Value>,
}

impl Function<'_> {
    pub fn values(&self) -> impl DoubleEndedIterator<Item = Value> + use<> {
        (0..self.insts.len() as u32).map(Value)
    }

    pub fn operands_of(&self, value: Value) -> &[Value] {
        let range = &self[value].operands;
        &self.operands[range.start as usize..range.end as usize]
    }

    pub fn constant(&self, value: Value) -> Option<i64> {
        match self[value].op {
            Op::Const(number) => Some(number),
            _ => None,
        }
    }
}

impl<'a> Index<Value> for Function<'a> {
    type Output = Inst<'a>;

    fn index(&self, value: Value) -> &Inst<'a> {
        &self.insts[value.index()]
    }
}
