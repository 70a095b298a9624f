//! Finds the table behind an indirect jump.
//!
//! A table's address is the same on every path to its jump, so one path back from the jump is
//! enough to find it, however far its `lea` was hoisted. Its length is not read from the bounds
//! check, which compilers drop or disguise: the table ends at the next address that anything refers
//! to, or at the first entry that leads out of the function.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

/// How many instructions back a register's definition is looked for.
const REACH: usize = 2000;
/// How many definitions deep an expression is followed.
const DEPTH: u32 = 6;

#[derive(Clone, Copy)]
pub struct Table {
    pub address: u64,
    /// Entries are 32-bit distances from this address, or else whole addresses.
    pub(crate) relative_to: Option<u64>,
}

/// What a register holds, as far as tables go.
#[derive(Clone, Copy)]
enum Holds {
    Address(u64),
    /// A 32-bit entry of the table at this address.
    Distance(u64),
    Target(Table),
    Other,
}

fn target(address: u64, relative_to: Option<u64>) -> Holds {
    Holds::Target(Table {
        address,
        relative_to,
    })
}

trait Path: Iterator<Item = Instruction> + Clone {}
impl<T: Iterator<Item = Instruction> + Clone> Path for T {}

/// `path` is the instructions that lead to `jump`, latest first.
pub fn find(jump: &Instruction, path: impl Iterator<Item = Instruction> + Clone) -> Option<Table> {
    match operand(jump, 0, path.take(REACH), DEPTH) {
        Holds::Target(table) => Some(table),
        _ => None,
    }
}

fn operand(instruction: &Instruction, index: u32, path: impl Path, depth: u32) -> Holds {
    match instruction.op_kind(index) {
        OpKind::Register => register(instruction.op_register(index), path, depth),
        OpKind::Immediate32 | OpKind::Immediate32to64 => {
            Holds::Address(instruction.immediate(index))
        }
        OpKind::Memory if let Some(table) = indexed(instruction, path, depth) => {
            match instruction.memory_size().size() {
                4 => Holds::Distance(table),
                8 => target(table, None),
                _ => Holds::Other,
            }
        }
        _ => Holds::Other,
    }
}

/// The constant part of a memory operand that indexes a table.
fn indexed(instruction: &Instruction, path: impl Path, depth: u32) -> Option<u64> {
    if instruction.is_ip_rel_memory_operand() {
        return None;
    }
    let displacement = instruction.memory_displacement64();
    let unscaled_index =
        (instruction.memory_index_scale() == 1).then(|| instruction.memory_index());
    let base = [instruction.memory_base()]
        .into_iter()
        .chain(unscaled_index)
        .find_map(|part| match register(part, path.clone(), depth) {
            Holds::Address(address) => Some(address),
            _ => None,
        });
    Some(displacement.wrapping_add(base.unwrap_or(0)))
}

fn register(wanted: Register, mut path: impl Path, depth: u32) -> Holds {
    if !wanted.is_gpr() || depth == 0 {
        return Holds::Other;
    }
    let wanted = wanted.full_register();
    let writes = |it: &Instruction| match it.mnemonic() {
        Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Push | Mnemonic::Jmp | Mnemonic::Bt => false,
        Mnemonic::Call => wanted == Register::RAX,
        _ => it.op0_register().full_register() == wanted,
    };
    let Some(definition) = path.find(writes) else {
        return Holds::Other;
    };
    let of = |source| register(source, path.clone(), depth - 1);
    match definition.mnemonic() {
        Mnemonic::Lea if definition.is_ip_rel_memory_operand() => {
            Holds::Address(definition.ip_rel_memory_address())
        }
        Mnemonic::Lea => sum(of(definition.memory_base()), of(definition.memory_index())),
        Mnemonic::Add => sum(of(wanted), operand(&definition, 1, path.clone(), depth - 1)),
        Mnemonic::Mov | Mnemonic::Movsxd => operand(&definition, 1, path, depth - 1),
        _ => Holds::Other,
    }
}

fn sum(left: Holds, right: Holds) -> Holds {
    match (left, right) {
        (Holds::Distance(table), Holds::Address(from))
        | (Holds::Address(from), Holds::Distance(table)) => target(table, Some(from)),
        // Unoptimised code adds the table's address to the scaled index before the load.
        (Holds::Other, Holds::Address(table)) => Holds::Address(table),
        _ => Holds::Other,
    }
}

impl Table {
    /// What each entry leads to, for a table whose relocated bytes start `memory`.
    pub fn loaded_targets(&self, memory: &[u8]) -> impl Iterator<Item = u64> {
        (memory.chunks_exact(self.entry_bytes())).filter_map(|entry| match self.relative_to {
            Some(_) => self.at_distance(entry),
            None => entry.first_chunk().copied().map(u64::from_le_bytes),
        })
    }

    pub(crate) fn entry_bytes(&self) -> usize {
        if self.relative_to.is_some() { 4 } else { 8 }
    }

    pub(crate) fn at_distance(&self, entry: &[u8]) -> Option<u64> {
        let distance = i32::from_le_bytes(*entry.first_chunk()?);
        Some(self.relative_to?.wrapping_add_signed(distance.into()))
    }
}
