//! Instructions, as capstone reads them.

use capstone::arch::x86::{ArchMode, X86OpMem, X86Operand, X86OperandType};
use capstone::prelude::*;
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::rc::Rc;

/// A general register's number, and a set of them.
pub type Reg = usize;
pub type Regs = u16;

pub const RAX: Reg = 0;
pub const RCX: Reg = 1;
pub const RDX: Reg = 2;
pub const RSP: Reg = 4;
pub const RBP: Reg = 5;
pub const RSI: Reg = 6;
pub const RDI: Reg = 7;

pub const REGISTER_NAMES: [&str; 16] = [
    "rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13",
    "r14", "r15",
];

pub fn members(regs: Regs) -> impl Iterator<Item = Reg> {
    let rests = std::iter::successors(Some(regs), |rest| Some(rest & rest.wrapping_sub(1)));
    rests
        .take_while(|&rest| rest != 0)
        .map(|rest| rest.trailing_zeros() as Reg)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operand {
    /// A general register's low bytes, and their count.
    Gpr(Reg, usize),
    /// `ah` and its kind.
    HighByte(Reg),
    /// Any other register, by capstone's number.
    Other(u16),
    Immediate(i64),
    Memory(Memory),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Memory {
    pub segment: Segment,
    pub base: Option<Reg>,
    pub index: Option<Reg>,
    pub scale: i64,
    /// The whole address, if it is relative to the instruction.
    pub displacement: i64,
    pub size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Segment {
    Flat,
    Fs,
    Gs,
}

impl Operand {
    /// In bytes. It is 0 for a number, and for a register that is not a general one.
    pub fn size(&self) -> usize {
        match self {
            Self::Gpr(_, size) => *size,
            Self::HighByte(_) => 1,
            Self::Memory(memory) => memory.size,
            Self::Other(_) | Self::Immediate(_) => 0,
        }
    }
}

impl Memory {
    pub fn registers(&self) -> Regs {
        let regs = self.base.into_iter().chain(self.index);
        regs.fold(0, |all, reg| all | 1 << reg)
    }

    pub fn absolute(&self) -> Option<u64> {
        (self.registers() == 0 && self.segment == Segment::Flat).then_some(self.displacement as u64)
    }
}

#[derive(Clone, Debug)]
pub struct Instruction {
    pub address: u64,
    pub end: u64,
    /// The mnemonic, without prefixes.
    pub name: &'static str,
    pub operands: Rc<[Operand]>,
    pub locked: bool,
    pub repeats: bool,
}

impl Instruction {
    /// Its first memory operand, and that operand's position.
    pub fn memory(&self) -> Option<(usize, Memory)> {
        (self.operands.iter().enumerate()).find_map(|(position, operand)| match operand {
            Operand::Memory(memory) => Some((position, *memory)),
            _ => None,
        })
    }

    /// `movsd` and `cmpsd` also name two instructions of SSE.
    pub fn is_string(&self) -> bool {
        let name = self.name;
        name.len() == 5
            && matches!(&name[..4], "movs" | "stos" | "lods" | "scas" | "cmps")
            && matches!(&name[4..], "b" | "w" | "d" | "q")
            && !self
                .operands
                .iter()
                .any(|it| matches!(it, Operand::Other(_)))
    }

    /// The register whose lowest byte is all that it sets, from the flags.
    pub fn sets_low_byte(&self) -> Option<Reg> {
        match self.operands[..] {
            [Operand::Gpr(reg, 1)] if self.name.starts_with("set") => Some(reg),
            _ => None,
        }
    }

    /// The registers that it names by their lowest byte, and uses in no other way but to replace them whole.
    pub fn low_bytes(&self) -> Regs {
        let is_explicit = matches!(
            self.name,
            "add" | "and" | "cmp" | "or" | "sbb" | "sub" | "test" | "xor"
        ) || matches!(self.name, "movzx" | "movsx")
            && self.operands[0].size() >= 4
            || self.sets_low_byte().is_some();
        let add = |all: Regs, operand: &Operand| match *operand {
            Operand::Gpr(reg, size) => Some(all | Regs::from(size == 1) << reg),
            Operand::Immediate(_) => Some(all),
            _ => None,
        };
        (self.operands.iter().try_fold(0, add))
            .filter(|_| is_explicit)
            .unwrap_or(0)
    }

    pub fn is_conditional_jump(&self) -> bool {
        self.name.starts_with('j') && !matches!(self.name, "jmp" | "jrcxz" | "jecxz")
    }

    /// Where a direct jump or call goes.
    pub fn target(&self) -> Option<u64> {
        match self.operands[..] {
            [Operand::Immediate(target)] if self.name.starts_with('j') || self.name == "call" => {
                Some(target as u64)
            }
            _ => None,
        }
    }
}

struct Decoder {
    capstone: Capstone,
    /// By capstone's number.
    registers: Vec<(Operand, String)>,
    names: RefCell<FxHashMap<String, &'static str>>,
    /// Instructions that mean the same anywhere, by their bytes; and by their first few bytes, the
    /// set of their lengths. Emitted code repeats itself, and capstone is slow.
    known: RefCell<FxHashMap<Box<[u8]>, Instruction>>,
    lengths: RefCell<FxHashMap<[u8; 2], u16>>,
}

/// Enough for the usual ones, in a few megabytes.
const MAX_KNOWN: usize = 1 << 15;

thread_local! {
    static DECODER: Decoder = Decoder::new();
}

/// The instruction at the start of `bytes`, if capstone knows it.
pub fn decode(bytes: &[u8], address: u64) -> Option<Instruction> {
    DECODER.with(|decoder| {
        decoder
            .recall(bytes, address)
            .or_else(|| decoder.read(bytes, address))
    })
}

/// Up to the first that capstone does not know.
pub fn decode_all(bytes: &[u8], start: u64) -> impl Iterator<Item = Instruction> {
    let at = move |address: u64| decode(&bytes[(address - start) as usize..], address);
    std::iter::successors(at(start), move |last| at(last.end))
}

impl Decoder {
    fn new() -> Self {
        let capstone = Capstone::new().x86().mode(ArchMode::Mode64).detail(true);
        let capstone = capstone.build().expect("capstone has x86");
        let registers = (0..256).map(|id| {
            let name = capstone.reg_name(RegId(id)).unwrap_or_default();
            (general(&name).unwrap_or(Operand::Other(id)), name)
        });
        Self {
            registers: registers.collect(),
            capstone,
            names: RefCell::default(),
            known: RefCell::default(),
            lengths: RefCell::default(),
        }
    }

    fn recall(&self, bytes: &[u8], address: u64) -> Option<Instruction> {
        let (lengths, known) = (
            *self.lengths.borrow().get(bytes.first_chunk()?)?,
            self.known.borrow(),
        );
        let found = members(lengths).find_map(|len| known.get(bytes.get(..len)?))?;
        Some(Instruction {
            address,
            end: address + (found.end - found.address),
            ..found.clone()
        })
    }

    fn read(&self, bytes: &[u8], address: u64) -> Option<Instruction> {
        let (mut instruction, is_relative) = self.read_prefixed(bytes, address)?;
        correct_size(&mut instruction);
        let bytes = &bytes[..(instruction.end - address) as usize];
        if let Some(start) = bytes.first_chunk().filter(|_| !is_relative) {
            let mut known = self.known.borrow_mut();
            if known.len() == MAX_KNOWN {
                known.clear();
            }
            known.insert(bytes.into(), instruction.clone());
            *self.lengths.borrow_mut().entry(*start).or_default() |= 1 << bytes.len();
        }
        Some(instruction)
    }

    /// A repeat prefix that does nothing confuses capstone, so a harmless one takes its place.
    fn read_prefixed(&self, bytes: &[u8], address: u64) -> Option<(Instruction, bool)> {
        const DS: u8 = 0x3e;
        const FS: u8 = 0x64;
        const GS: u8 = 0x65;
        let found = self.convert(bytes, address);
        let mut prefixes = bytes
            .iter()
            .take_while(|it| matches!(it, &&(FS | GS | 0x66 | 0xf0 | 0xf2 | 0xf3)));
        let Some(repeat) = prefixes.position(|it| matches!(it, 0xf2 | 0xf3)) else {
            return found;
        };
        let mut without = bytes[..bytes.len().min(15)].to_vec();
        without[repeat] = if matches!(bytes[0], FS | GS) {
            bytes[0]
        } else {
            DS
        };
        match (found, self.convert(&without, address)) {
            (Some(found), Some(mut bare)) if found.0.name == bare.0.name => {
                bare.0.repeats = bare.0.is_string();
                Some(bare)
            }
            (found, bare) => found.or(bare),
        }
    }

    /// Also says whether its meaning depends on its address.
    fn convert(&self, bytes: &[u8], address: u64) -> Option<(Instruction, bool)> {
        let mut stream = self
            .capstone
            .disasm_iter(bytes, address)
            .expect("enough memory");
        let raw = stream.next()?;
        let detail = self.capstone.insn_detail(&raw).expect("details are on");
        let detail = detail.arch_detail();
        let (text, end) = (
            raw.mnemonic().unwrap_or(""),
            raw.address() + raw.len() as u64,
        );
        let (prefixes, name) = text.rsplit_once(' ').unwrap_or(("", text));
        let operands = detail.x86().expect("the only architecture").operands();
        let instruction = Instruction {
            address: raw.address(),
            end,
            name: self.intern(name),
            operands: operands.filter_map(|it| self.operand(&it, end)).collect(),
            locked: prefixes.contains("lock"),
            repeats: prefixes.contains("rep"),
        };
        let is_relative = instruction.target().is_some()
            || name.starts_with("loop")
            || name == "xbegin"
            || raw.op_str().is_some_and(|it| it.contains("ip"));
        Some((instruction, is_relative))
    }

    fn intern(&self, name: &str) -> &'static str {
        let known = self.names.borrow().get(name).copied();
        known.unwrap_or_else(|| {
            let leaked = &*name.to_owned().leak();
            self.names.borrow_mut().insert(name.into(), leaked);
            leaked
        })
    }

    fn operand(&self, operand: &X86Operand, end: u64) -> Option<Operand> {
        Some(match &operand.op_type {
            X86OperandType::Reg(id) => self.registers[usize::from(id.0)].0,
            X86OperandType::Imm(value) => Operand::Immediate(*value),
            X86OperandType::Mem(it) => Operand::Memory(self.memory(it, operand.size.into(), end)),
            X86OperandType::Invalid => return None,
        })
    }

    fn memory(&self, memory: &X86OpMem, size: usize, end: u64) -> Memory {
        let name = |id: RegId| &self.registers[usize::from(id.0)].1[..];
        let number = |id: RegId| match self.registers[usize::from(id.0)].0 {
            Operand::Gpr(reg, _) => Some(reg),
            _ => None,
        };
        let origin = if name(memory.base()) == "rip" { end } else { 0 };
        let index = number(memory.index());
        Memory {
            segment: match name(memory.segment()) {
                "fs" => Segment::Fs,
                "gs" => Segment::Gs,
                _ => Segment::Flat,
            },
            base: number(memory.base()),
            index,
            scale: index.map_or(1, |_| memory.scale().into()),
            displacement: memory.disp().wrapping_add_unsigned(origin),
            size,
        }
    }
}

/// Mends the mistakes of capstone's that `agreement` finds.
fn correct_size(instruction: &mut Instruction) {
    let name = instruction.name;
    for operand in Rc::make_mut(&mut instruction.operands) {
        if let Operand::Memory(memory) = operand
            && (name == "comisd" || name.starts_with("vgf2p8affine") && memory.size == 1)
        {
            memory.size = 8;
        }
    }
}

fn general(name: &str) -> Option<Operand> {
    REGISTER_NAMES.iter().enumerate().find_map(|(reg, full)| {
        let word = &full[1..];
        let parts = match reg {
            0..4 if name == word.replace('x', "h") => return Some(Operand::HighByte(reg)),
            0..4 => [word.replace('x', "l"), word.into(), format!("e{word}")],
            4..8 => [format!("{word}l"), word.into(), format!("e{word}")],
            _ => ["b", "w", "d"].map(|suffix| format!("{full}{suffix}")),
        };
        let mut widths = parts.iter().map(String::as_str).chain([*full]);
        Some(Operand::Gpr(reg, 1 << widths.position(|it| it == name)?))
    })
}
