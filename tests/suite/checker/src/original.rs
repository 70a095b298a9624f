//! The original program's instructions, and the kinds that the checker tells apart.

use crate::decode::{Instruction, Memory, Operand, Reg, decode};
use crate::effects::Effects;
use crate::subject::{Source, Subject};
use rustc_hash::FxHashMap;

/// The original instructions that a region covers. One that does not decode is left out.
pub struct Program(FxHashMap<u64, Original>);

pub struct Original {
    pub instruction: Instruction,
    pub effects: Effects,
    pub kind: Kind,
    /// Its memory operand.
    pub operand: Option<Memory>,
    /// The symbol that a call or a jump reaches through the GOT or the PLT.
    pub import: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// It only loads a whole register.
    Load {
        to: Reg,
        size: usize,
        signed: bool,
    },
    /// It only stores a register's low bytes, or a number.
    Store(Reg),
    StoreNumber(u64),
    /// `to` becomes `from` plus a number, in 64 bits.
    Sum {
        to: Reg,
        from: Reg,
        addend: i64,
    },
    /// `rep stos` or a store with a mask of bytes, which emitted code may do by storing zeros.
    Fill,
    Nothing,
    Jump(u64),
    Branch(u64),
    Call,
    IndirectJump,
    Return,
    /// It has no successor that the checker knows.
    Stop,
    Other,
}

impl Program {
    pub fn of(subject: &Subject) -> Self {
        let known = subject.region.addresses.iter().filter_map(|&address| {
            let instruction = instruction_at(subject.source, address)?;
            Some((address, Original::of(instruction, subject.source)))
        });
        Self(known.collect())
    }

    pub fn at(&self, address: u64) -> Option<&Original> {
        self.0.get(&address)
    }

    /// Whether some instruction that has bytes does not decode.
    pub fn has_gaps(&self, subject: &Subject) -> bool {
        let mut addresses = subject.region.addresses.iter();
        addresses.any(|&it| self.at(it).is_none() && !subject.source.code_at(it).is_empty())
    }

    /// Whether only no-ops and jumps come between `from` and `to`.
    pub fn leads_to(&self, from: u64, to: u64) -> bool {
        let way = std::iter::successors(Some(from), |&address| {
            let original = self.at(address)?;
            match original.kind {
                Kind::Nothing => Some(original.instruction.end),
                Kind::Jump(target) => Some(target),
                _ => None,
            }
        });
        way.take(self.0.len() + 1).any(|address| address == to)
    }
}

pub fn instruction_at(source: &dyn Source, address: u64) -> Option<Instruction> {
    decode(source.code_at(address), address)
}

impl Original {
    fn of(instruction: Instruction, source: &dyn Source) -> Self {
        let (kind, effects) = (kind_of(&instruction), Effects::of(&instruction));
        let transfers = matches!(kind, Kind::Call | Kind::IndirectJump);
        let operand = instruction.memory().map(|it| it.1);
        Self {
            import: transfers.then(|| import(&instruction, source)).flatten(),
            operand: operand.filter(|_| effects.loads || effects.stores),
            instruction,
            effects,
            kind,
        }
    }

    pub fn operand_size(&self) -> usize {
        self.operand.map_or(0, |it| it.size)
    }

    /// Whether other threads must see its load and its store as one.
    pub fn is_atomic(&self) -> bool {
        self.instruction.locked || self.instruction.name == "xchg"
    }

    pub fn is_transfer(&self) -> bool {
        matches!(self.kind, Kind::Call | Kind::IndirectJump)
    }

    pub fn allocates(&self) -> bool {
        matches!(self.import.as_deref(), Some("malloc" | "_Znwm"))
    }

    pub fn frees(&self) -> bool {
        matches!(self.import.as_deref(), Some("free" | "_ZdlPv" | "_ZdlPvm"))
    }
}

fn kind_of(instruction: &Instruction) -> Kind {
    use Operand::{Gpr, Immediate, Memory, Other};
    match (instruction.name, &instruction.operands[..]) {
        (name @ ("mov" | "movzx" | "movsx" | "movsxd"), &[Gpr(to, size @ 4..), Memory(_)]) => {
            let signed = name.starts_with("movsx");
            Kind::Load { to, size, signed }
        }
        ("mov", &[Memory(_), Gpr(from, _)]) => Kind::Store(from),
        ("mov", &[Memory(_), Immediate(value)]) => Kind::StoreNumber(value as u64),
        ("mov", &[Gpr(to, 8), Gpr(from, 8)]) => Kind::Sum {
            to,
            from,
            addend: 0,
        },
        ("add", &[Gpr(to, 8), Immediate(addend)]) => Kind::Sum {
            to,
            from: to,
            addend,
        },
        ("lea", &[Gpr(to, 8), Memory(sum)]) if sum.index.is_none() => {
            let addend = sum.displacement;
            (sum.base).map_or(Kind::Other, |from| Kind::Sum { to, from, addend })
        }
        ("vmovdqu8", [Memory(_), Other(_), Other(_)]) => Kind::Fill,
        (name, _) if name.starts_with("stos") && instruction.is_string() && instruction.repeats => {
            Kind::Fill
        }
        ("nop", _) => Kind::Nothing,
        ("jmp", _) => instruction.target().map_or(Kind::IndirectJump, Kind::Jump),
        (_, &[Immediate(to)]) if instruction.is_conditional_jump() => Kind::Branch(to as u64),
        ("call", _) => Kind::Call,
        ("ret", _) => Kind::Return,
        (
            "hlt" | "ud0" | "ud1" | "ud2" | "int" | "int1" | "int3" | "jrcxz" | "jecxz" | "loop"
            | "loope" | "loopne" | "xbegin" | "xabort" | "xend" | "retf" | "iretq",
            _,
        ) => Kind::Stop,
        _ => Kind::Other,
    }
}

fn import(transfer: &Instruction, source: &dyn Source) -> Option<String> {
    let slot = match transfer.target() {
        None => transfer.memory()?.1,
        Some(entry) => {
            let mut jump = instruction_at(source, entry)?;
            if jump.name == "endbr64" {
                jump = instruction_at(source, jump.end)?;
            }
            jump.memory().filter(|_| jump.name == "jmp")?.1
        }
    };
    source.import(slot.absolute()?).map(String::from)
}
