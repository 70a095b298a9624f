//! What one instruction reads, writes and does to control, from iced's tables.

use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, InstructionInfoOptions, Mnemonic, OpAccess,
    OpKind, Register, RflagsBits,
};

use super::registers::{Regs, bit};

pub const ALL_FLAGS: u32 = RflagsBits::OF
    | RflagsBits::SF
    | RflagsBits::ZF
    | RflagsBits::AF
    | RflagsBits::CF
    | RflagsBits::PF;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    Next,
    Jump,
    Branch,
    Call,
    Return,
    IndirectJump,
    SystemCall,
    /// A trap, or invalid code.
    Stop,
}

impl Control {
    #[inline]
    pub fn of(instruction: &Instruction) -> Self {
        use FlowControl as Flow;
        match (instruction.flow_control(), instruction.mnemonic()) {
            (_, Mnemonic::Syscall) => Self::SystemCall,
            (_, Mnemonic::Call) => Self::Call,
            (Flow::Exception, _) | (_, Mnemonic::Hlt | Mnemonic::Int3) => Self::Stop,
            (Flow::ConditionalBranch, _) | (_, Mnemonic::Xbegin) => Self::Branch,
            (Flow::UnconditionalBranch, _) => Self::Jump,
            (Flow::IndirectBranch, _) => Self::IndirectJump,
            (Flow::Return, _) => Self::Return,
            _ => Self::Next,
        }
    }
}

/// Whether it can run at another address. Traps, transactions, short loops and far transfers cannot.
#[inline]
pub fn is_movable(it: &Instruction) -> bool {
    match it.mnemonic() {
        Mnemonic::Syscall | Mnemonic::Ret => true,
        // It would store the trap flag, which is set to step through moved code.
        Mnemonic::Pushf | Mnemonic::Pushfq => false,
        Mnemonic::Call => it.is_call_near() || it.is_call_near_indirect(),
        Mnemonic::Jmp => it.is_jmp_short_or_near() || it.is_jmp_near_indirect(),
        _ => {
            it.is_jcc_short_or_near()
                || it.flow_control() == FlowControl::Next && !it.is_privileged()
        }
    }
}

/// A write that may not happen needs the old value too.
pub(crate) fn needs_value(access: OpAccess) -> bool {
    !matches!(
        access,
        OpAccess::Write | OpAccess::NoMemAccess | OpAccess::None
    )
}

pub(crate) fn may_write(access: OpAccess) -> bool {
    use OpAccess::{CondWrite, ReadCondWrite, ReadWrite, Write};
    matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite)
}

/// An explicit memory operand that could be in the heap, and could be given another address.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub position: u32,
    pub size: usize,
    pub reads: bool,
    pub writes: bool,
    /// It may leave some of its bytes unwritten.
    pub masked: bool,
    pub locked: bool,
}

#[derive(Clone, Debug)]
pub struct Effects {
    /// [`Control::Stop`] for any instruction that is not movable.
    pub control: Control,
    pub operand: Option<Operand>,
    /// Registers whose value it needs, other than to address `operand`.
    pub reads: Regs,
    pub address: Regs,
    pub writes: Regs,
    pub flags_read: u32,
    pub flags_written: u32,
    /// Those of them that it always writes.
    pub flags_killed: u32,
}

fn operand(instruction: &Instruction, access: impl Fn(u32) -> OpAccess) -> Option<Operand> {
    use Mnemonic::{Bt, Btc, Btr, Bts, Vmaskmovpd, Vmaskmovps, Vpmaskmovd, Vpmaskmovq};
    let mnemonic = instruction.mnemonic();
    let position =
        (0..instruction.op_count()).find(|&op| instruction.op_kind(op) == OpKind::Memory)?;
    let (base, index) = (instruction.memory_base(), instruction.memory_index());
    let size = instruction.memory_size().size();
    // With a register for the bit's number, these reach beyond their operand.
    let bit_string =
        matches!(mnemonic, Bt | Btc | Btr | Bts) && instruction.op1_kind() == OpKind::Register;
    let plain = |register: Register| register == Register::None || register.is_gpr64();
    let access = access(position);
    let translatable = plain(base)
        && plain(index)
        && base != Register::RSP
        && (base, index) != (Register::None, Register::None)
        && !matches!(instruction.segment_prefix(), Register::FS | Register::GS)
        && (1..=64).contains(&size)
        && !bit_string
        && !matches!(access, OpAccess::None | OpAccess::NoMemAccess);
    translatable.then(|| Operand {
        position,
        size,
        reads: !matches!(access, OpAccess::Write | OpAccess::CondWrite),
        writes: may_write(access),
        masked: matches!(access, OpAccess::CondWrite | OpAccess::ReadCondWrite)
            || instruction.has_op_mask()
            || matches!(mnemonic, Vmaskmovps | Vmaskmovpd | Vpmaskmovd | Vpmaskmovq),
        locked: instruction.has_lock_prefix() || mnemonic == Mnemonic::Xchg,
    })
}

impl Effects {
    pub fn of(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Self {
        let info = factory.info_options(instruction, InstructionInfoOptions::NO_MEMORY_USAGE);
        let control = is_movable(instruction).then(|| Control::of(instruction));
        let control = control.unwrap_or(Control::Stop);
        let operand = operand(instruction, |position| info.op_access(position))
            .filter(|_| control != Control::Stop);
        // iced lists a register once for each use, so one use of each goes to the address.
        let mut addressing = match operand {
            Some(_) => [instruction.memory_base(), instruction.memory_index()],
            None => [Register::None; 2],
        };
        let address = bit(addressing[0]) | bit(addressing[1]);
        let (mut reads, mut writes) = (0, 0);
        for used in info.used_registers() {
            let register = used.register();
            let only_read = !may_write(used.access());
            if only_read && let Some(part) = addressing.iter_mut().find(|part| **part == register) {
                *part = Register::None;
                continue;
            }
            if !only_read {
                writes |= bit(register);
            }
            if needs_value(used.access()) || register.size() < 4 {
                reads |= bit(register);
            }
        }
        let flags_written = instruction.rflags_modified() & ALL_FLAGS;
        Self {
            control,
            operand,
            reads,
            address,
            writes,
            flags_read: instruction.rflags_read() & ALL_FLAGS,
            flags_written,
            flags_killed: flags_written * u32::from(!may_keep_flags(instruction)),
        }
    }

    /// The registers whose values it needs.
    pub fn inputs(&self) -> Regs {
        self.reads | self.address
    }

    pub fn uses(&self) -> Regs {
        self.reads | self.address | self.writes
    }
}

/// A count of zero leaves the flags as they were.
fn may_keep_flags(instruction: &Instruction) -> bool {
    use Mnemonic::{Rcl, Rcr, Rol, Ror, Sal, Sar, Shl, Shld, Shr, Shrd};
    instruction.is_string_instruction()
        || matches!(
            instruction.mnemonic(),
            Rcl | Rcr | Rol | Ror | Sal | Sar | Shl | Shld | Shr | Shrd
        ) && instruction.op_kind(instruction.op_count() - 1) == OpKind::Register
}
