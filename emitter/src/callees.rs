//! Which calls emitted code may make itself, with a return address of its own.
//!
//! No unwinder knows such an address, so the callee must be *closed*: it cannot throw, and calls
//! only closed functions and a few of libc's that cannot either. It must also leave its return
//! address alone, and only save and restore the callee-saved registers, which may hold indices.
//! An indirect call counts as closed while its destinations are, since a clone checks it.

use std::cell::RefCell;
use std::rc::Rc;

use iced_x86::{Code, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::descriptors::{ALLOCATORS, FIRST_THAT_FREES};
use crate::effects::{CALLEE_SAVED, Control, Effects, RSP, Regs};
use crate::flow::decode;
use crate::{Destinations, Program};

/// The most instructions in a closed function, with all that it calls.
const BUDGET: usize = 1500;

/// Imports that neither unwind, nor call back, nor look at their caller.
const LEAVES: &str = "_ZdaPv _ZdaPvm memcpy memmove memset memcmp bcmp memchr strlen strnlen strcmp \
    strncmp strcpy strchr strrchr sqrt sqrtf pow exp log log2 sin cos tan atan2 floor ceil fmod hypot";
/// Imports that end the process by a signal, whose handler gets the original return addresses.
const DEAD_ENDS: &str = "abort __assert_fail __stack_chk_fail";

#[derive(Clone)]
pub enum Callee {
    Closed(Closed),
    Leaf,
    /// Open, since a site is told by its return address and `new` may throw.
    Allocates(Allocator),
    /// A leaf.
    Frees(Allocator),
    DeadEnd,
    Open,
}

impl Callee {
    /// Whether it is an import that a closed function may go to.
    pub(crate) fn is_harmless_import(&self) -> bool {
        matches!(self, Self::Leaf | Self::Frees(_) | Self::DeadEnd)
    }
}

/// A closed function, with all that it calls.
#[derive(Clone)]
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
pub struct Callees(RefCell<FxHashMap<u64, Callee>>);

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
        self.0.borrow_mut().retain(|_, callee| !is_checked(callee));
    }

    /// The function that starts at `address`.
    pub(crate) fn at(&self, program: &dyn Program, address: u64) -> Callee {
        let find = || closed(program, address).map_or(Callee::Open, Callee::Closed);
        (self.0.borrow_mut().entry(address).or_insert_with(find)).clone()
    }

    /// `transfer` is a call, or a jump that may be a tail call.
    pub(crate) fn of(&self, program: &dyn Program, transfer: &Instruction) -> Callee {
        let through_slot = transfer.is_ip_rel_memory_operand();
        let key = if through_slot {
            transfer.ip_rel_memory_address()
        } else {
            transfer.near_branch_target()
        };
        if key == 0 {
            return Callee::Open;
        }
        let find = || {
            import(program, transfer)
                .or_else(|| closed(program, key).map(Callee::Closed))
                .unwrap_or(Callee::Open)
        };
        self.0.borrow_mut().entry(key).or_insert_with(find).clone()
    }
}

/// What `transfer` reaches, if it goes through the GOT or the PLT.
fn import(program: &dyn Program, transfer: &Instruction) -> Option<Callee> {
    let mut jump = *transfer;
    if !jump.is_ip_rel_memory_operand() {
        jump = decode(program, transfer.near_branch_target()).0;
        if jump.code() == Code::Endbr64 {
            jump = decode(program, jump.next_ip()).0;
        }
        (jump.is_jmp_near_indirect() && jump.is_ip_rel_memory_operand()).then_some(())?;
    }
    let slot = jump.ip_rel_memory_address();
    let name = program.import(jump.ip(), slot);
    let listed = |names: &str| {
        name.is_some_and(|name| {
            names
                .split_whitespace()
                .any(|listed| listed.as_bytes() == name)
        })
    };
    let allocator = (ALLOCATORS.iter())
        .position(|allocator| name == Some(allocator.to_bytes()))
        .map(|position| Allocator { position, slot });
    Some(match allocator {
        Some(allocator) if allocator.position < FIRST_THAT_FREES => Callee::Allocates(allocator),
        Some(allocator) => Callee::Frees(allocator),
        None if listed(LEAVES) => Callee::Leaf,
        None if listed(DEAD_ENDS) => Callee::DeadEnd,
        None => Callee::Open,
    })
}

/// What is known of `transfer`, an indirect call or jump, for checking it as a call.
pub fn destinations<'a>(program: &'a dyn Program, transfer: &Instruction) -> Destinations<'a> {
    let address = transfer.ip();
    let is_import = transfer.is_ip_rel_memory_operand()
        && (program.import(address, transfer.ip_rel_memory_address())).is_some();
    if is_import || transfer.is_jmp_near_indirect() && !program.cases(address).is_empty() {
        return Destinations::Open;
    }
    program.destinations(address)
}

/// A function's stack frame at one instruction.
#[derive(Clone, Copy)]
struct Frame {
    /// How far the stack pointer, and the frame pointer if there is one, are below the return address.
    depth: i64,
    frame_depth: Option<i64>,
    /// The callee-saved registers that still hold the caller's values.
    callers: Regs,
}

impl Frame {
    const ENTRY: Self = Self {
        depth: 0,
        frame_depth: None,
        callers: CALLEE_SAVED,
    };

    /// `None` if the instruction does something that a closed function may not.
    fn step(mut self, instruction: &Instruction, effects: &Effects) -> Option<Self> {
        let (target, source) = (instruction.op0_register(), instruction.op1_register());
        let saves = instruction.code() == Code::Push_r64;
        let base_depth = match instruction.memory_base() {
            Register::RSP => Some(self.depth),
            Register::RBP => self.frame_depth,
            _ => None,
        };
        let above_frame = base_depth.is_some_and(|depth| {
            (instruction.memory_displacement64() as i64).wrapping_sub(depth) as u64 <= 7
        });
        if !saves && (effects.reads | effects.address) & self.callers != 0
            || above_frame && instruction.mnemonic() != Mnemonic::Lea
        {
            return None;
        }
        self.callers &= !effects.writes;
        let immediate = instruction
            .try_immediate(1)
            .ok()
            .map(|immediate| immediate as i64);
        match (instruction.mnemonic(), target, source) {
            (Mnemonic::Call | Mnemonic::Ret, ..) => {}
            (Mnemonic::Push | Mnemonic::Pop, ..) => {
                self.depth -= i64::from(instruction.stack_pointer_increment())
            }
            (Mnemonic::Sub, Register::RSP, _) => self.depth += immediate?,
            (Mnemonic::Add, Register::RSP, _) => self.depth -= immediate?,
            (Mnemonic::Mov, Register::RBP, Register::RSP) => {
                return Some(Self {
                    frame_depth: Some(self.depth),
                    ..self
                });
            }
            // Registers that were restored before it, by moves, are in two places for a moment.
            (Mnemonic::Leave, ..)
                if self.callers | crate::effects::bit(Register::RBP) != CALLEE_SAVED =>
            {
                return None;
            }
            (Mnemonic::Leave, ..) => self.depth = self.frame_depth? - 8,
            _ if effects.writes & (1 << RSP) != 0 => return None,
            _ => {}
        }
        self.frame_depth = self
            .frame_depth
            .filter(|_| effects.writes & crate::effects::bit(Register::RBP) == 0);
        (self.depth >= 0).then_some(self)
    }
}

fn closed(program: &dyn Program, entry: u64) -> Option<Closed> {
    let mut factory = InstructionInfoFactory::new();
    let (mut seen, mut accesses) = (FxHashSet::default(), Vec::new());
    let (mut paths, mut written) = (vec![(entry, Frame::ENTRY)], 0);
    let (mut indirect_calls, mut seen_calls) = (0, 0);
    while let Some((address, frame)) = paths.pop() {
        if !seen.insert((address, frame.callers)) {
            continue;
        }
        let instruction = decode(program, address).0;
        let effects = Effects::of(&instruction, &mut factory);
        let after = frame
            .step(&instruction, &effects)
            .filter(|_| seen.len() <= BUDGET)?;
        accesses.extend(effects.operand.map(|_| address));
        written |= effects.writes;
        let (next, target) = (
            (instruction.next_ip(), after),
            instruction.near_branch_target(),
        );
        let direct = instruction.op0_kind() == OpKind::NearBranch64;
        match effects.control {
            Control::Next => paths.push(next),
            Control::Jump => paths.push((target, after)),
            Control::Branch => paths.extend([(target, after), next]),
            Control::Return if after.depth == 0 && instruction.op_count() == 0 => {}
            Control::Stop if instruction.mnemonic() == Mnemonic::Ud2 => {}
            Control::Call | Control::IndirectJump
                if !direct
                    && let known = destinations(program, &instruction)
                    && let Some(functions) = known.addresses() =>
            {
                match effects.control {
                    Control::Call => paths.push(next),
                    _ => (after.depth == 0).then_some(())?,
                }
                paths.extend(functions.into_iter().map(|it| (it, Frame::ENTRY)));
                indirect_calls += 1;
                seen_calls += usize::from(matches!(known, Destinations::Seen(_)));
            }
            Control::Call | Control::IndirectJump
                if direct || instruction.is_ip_rel_memory_operand() =>
            {
                match import(program, &instruction) {
                    None => paths.extend([next, (target, Frame::ENTRY)]),
                    Some(Callee::Leaf | Callee::Frees(_)) if effects.control == Control::Call => {
                        paths.push(next)
                    }
                    Some(Callee::Leaf | Callee::Frees(_) | Callee::DeadEnd) => {}
                    Some(_) => return None,
                }
            }
            _ => return None,
        }
    }
    Some(Closed {
        accesses: accesses.into(),
        written,
        indirect_calls,
        seen_calls,
    })
}
