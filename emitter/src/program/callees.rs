//! Which calls emitted code may make itself, with a return address of its own.
//!
//! No unwinder knows such an address, so the callee must be *closed*: it cannot throw, and calls
//! only closed functions and a few of libc's that cannot either. It must also leave its return
//! address alone, and only save and restore the callee-saved registers, which may hold indices.
//! An indirect call counts as closed while its destinations are, since a clone checks it.

use std::cell::RefCell;
use std::rc::Rc;

use iced_x86::{Code, Instruction, Mnemonic, Register};
use lifter::elf::plt;
use lifter::model;
use lifter::x86::{
    ALL_FLAGS, CALLEE_SAVED, Control, RBP, RSP, Regs, Stack, Step, Walk, forms, has,
};
use rustc_hash::FxHashMap;

use super::{Destinations, Program};
use crate::declined::Declined;
use crate::descriptors::ALLOCATORS;

/// The most instructions in a closed function, with all that it calls.
const BUDGET: usize = 1500;
/// How far into a callee to look for the flags being overwritten, and after it for its result being read.
pub const PEEK: usize = 24;

#[derive(Clone)]
pub enum Callee {
    Closed(Closed),
    Leaf,
    /// Open, since a site is told by its return address and `new` may throw.
    Allocates(Allocator),
    /// A leaf.
    Frees(Allocator),
    /// It aborts, and the signal's handler gets the original return addresses.
    DeadEnd,
    Open(Declined),
}

impl Callee {
    /// Whether it is an import that a closed function may go to.
    pub fn is_harmless_import(&self) -> bool {
        matches!(self, Self::Leaf | Self::Frees(_) | Self::DeadEnd)
    }

    fn function(program: &dyn Program, entry: u64) -> Self {
        closed(program, entry).map_or_else(Self::Open, Self::Closed)
    }

    /// What `transfer` reaches, if it goes through the GOT or the PLT.
    fn import(program: &dyn Program, transfer: &Instruction) -> Option<Self> {
        let target = transfer.near_branch_target();
        let (address, slot) = match plt::slot_of(transfer) {
            Some(slot) => (transfer.ip(), slot),
            None => (target, plt::slot_of_stub(program, target)?),
        };
        let name = str::from_utf8(program.import(address, slot).unwrap_or(b"")).unwrap_or("");
        let position = (ALLOCATORS.iter()).position(|it| it.to_bytes() == name.as_bytes());
        Some(match (position, model::is_leaf(name)) {
            (Some(position), false) => Self::Allocates(Allocator { position, slot }),
            (Some(position), true) => Self::Frees(Allocator { position, slot }),
            (None, true) => Self::Leaf,
            _ if model::aborts(name) => Self::DeadEnd,
            _ => Self::Open(Declined::OpenImport),
        })
    }
}

/// A closed function, with all that it calls.
#[derive(Clone, Default)]
pub struct Closed {
    /// The addresses of its accesses.
    pub accesses: Rc<[u64]>,
    pub written: Regs,
    /// Its indirect calls, and how many of them have been seen to run.
    pub indirect_calls: usize,
    pub seen_calls: usize,
}

/// An import that is one of [`ALLOCATORS`].
#[derive(Clone, Copy)]
pub struct Allocator {
    pub position: usize,
    /// Its GOT entry.
    pub slot: u64,
}

/// Remembers callees from one region to the next. It must be cleared when code is unloaded.
#[derive(Default)]
pub struct Callees {
    kinds: RefCell<FxHashMap<u64, Callee>>,
    flags: RefCell<FxHashMap<u64, u32>>,
}

impl Callees {
    /// Whether `call` goes to an allocator that emitted code can do in line.
    pub fn allocates(&self, program: &dyn Program, call: &Instruction) -> bool {
        matches!(self.of(program, call), Callee::Allocates(_))
    }

    pub fn is_closed(&self, program: &dyn Program, function: u64) -> bool {
        matches!(self.at(program, function), Callee::Closed(_))
    }

    /// Must follow any change to [`Program::destinations`]. No such change closes an open function.
    pub fn forget_checked(&self) {
        let is_checked = |it: &Callee| matches!(it, Callee::Closed(it) if it.indirect_calls > 0);
        self.kinds
            .borrow_mut()
            .retain(|_, callee| !is_checked(callee));
    }

    /// The flags that a callee may read. A call through a pointer or the PLT follows the psABI,
    /// which passes none; a direct one may be between two pieces of assembly.
    pub(crate) fn flags_into(&self, program: &dyn Program, call: &Instruction) -> u32 {
        if !call.is_call_near() {
            return 0;
        }
        let (function, flags) = (call.near_branch_target(), &mut self.flags.borrow_mut());
        *(flags.entry(function)).or_insert_with(|| flags_read(program, function))
    }

    /// The function that starts at `address`.
    pub(crate) fn at(&self, program: &dyn Program, address: u64) -> Callee {
        let find = || Callee::function(program, address);
        (self.kinds.borrow_mut().entry(address).or_insert_with(find)).clone()
    }

    /// `transfer` is a call, or a jump that may be a tail call.
    pub(crate) fn of(&self, program: &dyn Program, transfer: &Instruction) -> Callee {
        let key = plt::slot_of(transfer).unwrap_or(transfer.near_branch_target());
        if key == 0 {
            return Callee::Open(Declined::UnknownDestination);
        }
        let find =
            || Callee::import(program, transfer).unwrap_or_else(|| Callee::function(program, key));
        self.kinds
            .borrow_mut()
            .entry(key)
            .or_insert_with(find)
            .clone()
    }
}

/// Whether `transfer`, an indirect call or jump, goes through the GOT.
pub fn is_import(program: &dyn Program, transfer: &Instruction) -> bool {
    plt::slot_of(transfer).is_some_and(|slot| program.import(transfer.ip(), slot).is_some())
}

/// What is known of `transfer`, an indirect call or jump, for checking it as a call.
pub fn destinations<'a>(program: &'a dyn Program, transfer: &Instruction) -> Destinations<'a> {
    let is_switch = || transfer.is_jmp_near_indirect() && !program.cases(transfer.ip()).is_empty();
    if is_import(program, transfer) || is_switch() {
        return Destinations::Open;
    }
    program.destinations(transfer.ip())
}

fn flags_read(program: &dyn Program, function: u64) -> u32 {
    let (mut walk, mut unwritten, mut read) = (Walk::new(|()| 0), ALL_FLAGS, 0);
    walk.first(function, ());
    while walk.steps < PEEK
        && let Some((step, ())) = walk.step(program)
    {
        let (instruction, effects) = (&step.instruction, &step.effects);
        read |= effects.flags_read & unwritten;
        unwritten &= !effects.flags_written;
        match (effects.control, instruction.near_branch_target()) {
            _ if unwritten == 0 => break,
            (Control::Call | Control::IndirectJump, 0) => return read,
            (Control::Call | Control::Jump, target) => walk.first(target, ()),
            (Control::Next, _) => walk.first(instruction.next_ip(), ()),
            _ => break,
        }
    }
    read | unwritten
}

/// A function's stack frame at one instruction.
#[derive(Clone, Copy)]
struct Frame {
    stack: Stack,
    /// The callee-saved registers that still hold the caller's values.
    callers: Regs,
}

impl Frame {
    const ENTRY: Self = Self {
        stack: Stack::ENTRY,
        callers: CALLEE_SAVED,
    };

    fn after(self, step: &Step) -> Result<Self, Declined> {
        let (instruction, effects) = (&step.instruction, &step.effects);
        if instruction.code() != Code::Push_r64 && effects.inputs() & self.callers != 0 {
            return Err(Declined::UsesSavedRegister);
        }
        let offset = self.stack.operand_offset(instruction);
        if matches!(offset, Some(0..8)) && instruction.mnemonic() != Mnemonic::Lea {
            return Err(Declined::ReadsReturnAddress);
        }
        let (mut stack, callers) = (
            self.stack.after(instruction),
            self.callers & !effects.writes,
        );
        if has(effects.writes, RBP) && forms::copy(instruction) != Some((RBP, RSP)) {
            stack.rbp = None;
        }
        // The other moves that `Stack` follows are guesses, which do for an analysis but not here.
        let is_exact = match (instruction.mnemonic(), instruction.op0_register()) {
            (Mnemonic::Ret, _) => return Ok(self),
            (Mnemonic::Call | Mnemonic::Push | Mnemonic::Pop, _) => true,
            (Mnemonic::Add | Mnemonic::Sub, Register::RSP) => true,
            // Registers that were restored before it, by moves, are in two places for a moment.
            (Mnemonic::Leave, _) => callers | 1 << RBP == CALLEE_SAVED,
            _ => !has(effects.writes, RSP),
        };
        match stack.rsp {
            Some(..=0) if is_exact => Ok(Self { stack, callers }),
            _ => Err(Declined::LosesStack),
        }
    }
}

fn closed(program: &dyn Program, entry: u64) -> Result<Closed, Declined> {
    let (mut closed, mut accesses) = (Closed::default(), Vec::new());
    let mut walk = Walk::new(|frame: &Frame| frame.callers.into());
    walk.first(entry, Frame::ENTRY);
    while let Some((step, frame)) = walk.step(program) {
        let (instruction, effects, after) = (&step.instruction, &step.effects, frame.after(&step)?);
        let (target, is_popped) = (instruction.near_branch_target(), after.stack.rsp == Some(0));
        accesses.extend(effects.operand.map(|_| instruction.ip()));
        closed.written |= effects.writes;
        let mut functions = Vec::new();
        match effects.control {
            _ if walk.steps > BUDGET => return Err(Declined::TooLarge),
            Control::Next | Control::Jump | Control::Branch => {}
            Control::Return if is_popped && instruction.op_count() == 0 => {}
            Control::Return => return Err(Declined::LosesStack),
            Control::Stop if instruction.mnemonic() == Mnemonic::Ud2 => {}
            Control::Stop | Control::SystemCall => return Err(Declined::Immovable),
            _ if target == 0
                && let known = destinations(program, instruction)
                && let Some(addresses) = known.addresses() =>
            {
                if effects.control == Control::IndirectJump && !is_popped {
                    return Err(Declined::LosesStack);
                }
                functions = addresses;
                closed.indirect_calls += 1;
                closed.seen_calls += usize::from(matches!(known, Destinations::Seen(_)));
            }
            _ if target == 0 && plt::slot_of(instruction).is_none() => {
                return Err(Declined::UnknownDestination);
            }
            _ => match Callee::import(program, instruction) {
                None => functions.push(target),
                Some(Callee::DeadEnd) => continue,
                Some(callee) if callee.is_harmless_import() => {}
                Some(_) => return Err(Declined::OpenImport),
            },
        }
        (step.successors().rev()).for_each(|next| walk.first(next, after));
        (functions.into_iter()).for_each(|entry| walk.first(entry, Frame::ENTRY));
    }
    closed.accesses = accesses.into();
    Ok(closed)
}
