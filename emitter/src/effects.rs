//! What one instruction reads, writes and does to control, from iced's tables.

use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, InstructionInfoOptions, Mnemonic, OpAccess,
    OpKind, Register, RflagsBits,
};

/// A general register's number.
pub type Reg = u8;
/// A set of general registers.
pub type Regs = u16;

pub const RESULT: Reg = 0;
pub const RSP: Reg = 4;
pub const FIRST_ARGUMENT: Reg = 7;
/// By the psABI: rbx, rbp and r12 to r15; and rdi, rsi, rdx, rcx, r8 and r9.
pub const CALLEE_SAVED: Regs = 0b1111_0000_0010_1000;
pub const ARGUMENTS: Regs = 0b0000_0011_1100_0110;
pub const ALL_FLAGS: u32 = RflagsBits::OF
    | RflagsBits::SF
    | RflagsBits::ZF
    | RflagsBits::AF
    | RflagsBits::CF
    | RflagsBits::PF;

pub fn number(register: Register) -> Option<Reg> {
    register
        .is_gpr()
        .then(|| register.full_register().number() as Reg)
}

pub fn bit(register: Register) -> Regs {
    number(register).map_or(0, |reg| 1 << reg)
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    Next,
    Jump,
    Branch,
    Call,
    Return,
    IndirectJump,
    SystemCall,
    /// Runs only where it is: traps, transactions, short loops and invalid code.
    Stop,
}

/// An explicit memory operand that could be in a pool, and can be translated.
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

fn control_of(instruction: &Instruction) -> Control {
    match instruction.flow_control() {
        _ if instruction.mnemonic() == Mnemonic::Syscall => Control::SystemCall,
        _ if instruction.is_privileged() => Control::Stop,
        // It would store the trap flag, which the runtime sets to reach a snapshot.
        _ if matches!(instruction.mnemonic(), Mnemonic::Pushf | Mnemonic::Pushfq) => Control::Stop,
        FlowControl::Next => Control::Next,
        _ if instruction.is_jmp_short_or_near() => Control::Jump,
        _ if instruction.is_jcc_short_or_near() => Control::Branch,
        _ if instruction.is_call_near() || instruction.is_call_near_indirect() => Control::Call,
        _ if instruction.is_jmp_near_indirect() => Control::IndirectJump,
        _ if instruction.mnemonic() == Mnemonic::Ret => Control::Return,
        _ => Control::Stop,
    }
}

/// Whether a region can run `instruction`, so that its original may be overwritten.
pub fn can_emit(instruction: &Instruction) -> bool {
    control_of(instruction) != Control::Stop
}

/// The operand of `instruction` that emitted code could redirect to a record.
pub fn operand_of(instruction: &Instruction) -> Option<Operand> {
    Effects::of(instruction, &mut InstructionInfoFactory::new()).operand
}

fn operand(instruction: &Instruction, access: impl Fn(u32) -> OpAccess) -> Option<Operand> {
    let position =
        (0..instruction.op_count()).find(|&op| instruction.op_kind(op) == OpKind::Memory)?;
    let (base, index) = (instruction.memory_base(), instruction.memory_index());
    let size = instruction.memory_size().size();
    // With a register for the bit's number, these reach beyond their operand.
    let bit_string = matches!(
        instruction.mnemonic(),
        Mnemonic::Bt | Mnemonic::Btc | Mnemonic::Btr | Mnemonic::Bts
    ) && instruction.op1_kind() == OpKind::Register;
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
        writes: !matches!(access, OpAccess::Read | OpAccess::CondRead),
        masked: matches!(access, OpAccess::CondWrite | OpAccess::ReadCondWrite)
            || instruction.has_op_mask()
            || matches!(
                instruction.mnemonic(),
                Mnemonic::Vmaskmovps
                    | Mnemonic::Vmaskmovpd
                    | Mnemonic::Vpmaskmovd
                    | Mnemonic::Vpmaskmovq
            ),
        locked: instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg,
    })
}

impl Effects {
    pub fn of(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Self {
        let info = factory.info_options(instruction, InstructionInfoOptions::NO_MEMORY_USAGE);
        let control = control_of(instruction);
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
            let only_read = matches!(used.access(), OpAccess::Read | OpAccess::CondRead);
            if only_read && let Some(part) = addressing.iter_mut().find(|part| **part == register) {
                *part = Register::None;
                continue;
            }
            if !only_read {
                writes |= bit(register);
            }
            if used.access() != OpAccess::Write || register.size() < 4 {
                reads |= bit(register);
            }
        }
        let flags_written = instruction.rflags_modified() & ALL_FLAGS;
        let flags_read = instruction.rflags_read() & ALL_FLAGS;
        let flags_killed = if may_keep_flags(instruction) {
            0
        } else {
            flags_written
        };
        Self {
            control,
            operand,
            reads,
            address,
            writes,
            flags_read,
            flags_written,
            flags_killed,
        }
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
