//! Collects a region's bytes, and notes each number in them that depends on where things are.

use dynasmrt::components::LabelRegistry;
use dynasmrt::relocations::Relocation as _;
use dynasmrt::x64::X64Relocation;
use dynasmrt::{AssemblyOffset, DynamicLabel};
use iced_x86::{ConditionCode, Encoder, IcedError, Instruction, MemoryOperand, OpKind, Register};
use lifter::x86::Reg;
use rustc_hash::FxHashMap;

use super::region::{Emitted, Link, OutOfReach, Recovery, Relocation, Snapshot, Target, Trap};
use crate::declined::Declined;

macro_rules! asm {
    ($out:expr; $($code:tt)*) => {{
        #[allow(clippy::useless_conversion)]
        { dynasmrt::dynasm!($out; .arch x64; $($code)*); }
    }};
}
pub(crate) use asm;

const JUMP_BYTES: usize = 5;
/// Few regions below the full tier are larger.
const USUAL_BYTES: usize = 2048;

enum Table {
    Words(Vec<u16>),
    Address(u64),
}

pub struct Assembler {
    emitted: Emitted,
    origin: u64,
    /// Where the scratch area is, from the thread pointer.
    scratch: i32,
    encoder: Encoder,
    out_of_reach: bool,
    labels: LabelRegistry,
    /// The links to labels, by their position among all links.
    labelled: Vec<(usize, DynamicLabel)>,
    /// The jumps to versions: where each ends, whether it is unconditional, and its link.
    jumps: Vec<(usize, bool, usize)>,
    tables: Vec<(DynamicLabel, Table)>,
    recoveries: FxHashMap<Recovery, u16>,
}

/// What [`asm`] expands to.
impl Assembler {
    pub fn extend(&mut self, bytes: &[u8]) {
        self.emitted.region.code.extend_from_slice(bytes);
    }

    pub fn push(&mut self, byte: u8) {
        self.emitted.region.code.push(byte);
    }

    pub fn push_i8(&mut self, value: i8) {
        self.push(value as u8);
    }

    pub fn push_i32(&mut self, value: i32) {
        self.extend(&value.to_le_bytes());
    }

    pub fn push_i64(&mut self, value: i64) {
        self.extend(&value.to_le_bytes());
    }

    pub fn dynamic_label(&mut self, label: DynamicLabel) {
        let here = AssemblyOffset(self.offset());
        (self.labels.define_dynamic(label, here)).expect("a label is placed once");
    }

    /// The field and its instruction's end are counted back from here. No label has an addend.
    pub fn dynamic_reloc(&mut self, label: DynamicLabel, _: isize, field: u8, end: u8, kind: u8) {
        let [at, end] = [field, end].map(|back| self.offset() - usize::from(back));
        self.labelled.push((self.emitted.links.len(), label));
        let size = X64Relocation::from_encoding(kind).size();
        self.link(at, size, end, Target::Own(0));
    }
}

impl Assembler {
    pub fn new(origin: u64, scratch: i32) -> Self {
        // Most regions then allocate each list once.
        let mut emitted = Emitted::default();
        emitted.region.code.reserve(USUAL_BYTES);
        emitted.region.snapshots.reserve(USUAL_BYTES / 16);
        emitted.region.recoveries.reserve(USUAL_BYTES / 128);
        emitted.links.reserve(USUAL_BYTES / 32);
        emitted.relocations.reserve(USUAL_BYTES / 32);
        Self {
            emitted,
            origin,
            scratch,
            encoder: Encoder::new(64),
            out_of_reach: false,
            labels: LabelRegistry::with_capacity(0, 0, USUAL_BYTES / 16),
            labelled: Vec::with_capacity(USUAL_BYTES / 32),
            jumps: Vec::new(),
            tables: Vec::new(),
            recoveries: FxHashMap::with_capacity_and_hasher(USUAL_BYTES / 128, Default::default()),
        }
    }

    pub fn offset(&self) -> usize {
        self.emitted.region.code.len()
    }

    pub fn label(&mut self) -> DynamicLabel {
        self.labels.new_dynamic_label()
    }

    pub fn start_entry(&mut self) {
        let here = self.offset();
        self.emitted.region.entries.push(here);
    }

    pub fn start_cold(&mut self) {
        self.emitted.region.cold = self.offset();
    }

    fn link(&mut self, at: usize, size: usize, end: usize, target: Target) {
        let link = Link {
            at,
            size,
            end,
            target,
        };
        self.emitted.links.push(link);
    }

    /// Notes that the last `back` bytes start with `relocation`.
    fn relocate(&mut self, back: usize, relocation: Relocation) {
        let at = self.offset() - back;
        self.emitted.relocations.push((at, relocation));
    }

    pub fn can_encode(&mut self, instruction: &Instruction) -> bool {
        let encoded = self.encoder.encode(instruction, self.origin).is_ok();
        let mut bytes = self.encoder.take_buffer();
        bytes.clear();
        self.encoder.set_buffer(bytes);
        encoded
    }

    /// For an instruction whose memory operand is the program's own, which may be in its TLS.
    pub fn reencode(&mut self, instruction: &Instruction) {
        let start = self.offset();
        let encoded = self.encoder.encode(instruction, self.origin + start as u64);
        self.out_of_reach |= encoded.is_err();
        let mut bytes = self.encoder.take_buffer();
        self.emitted.region.code.append(&mut bytes);
        self.encoder.set_buffer(bytes);
        let end = self.offset();
        if instruction.op0_kind() == OpKind::NearBranch64 && encoded.is_ok() {
            let target = Target::Exit(instruction.near_branch_target());
            self.link(end - 4, 4, end, target);
        } else if instruction.is_ip_rel_memory_operand() {
            let at = start + self.encoder.get_constant_offsets().displacement_offset();
            let target = Target::Data(instruction.ip_rel_memory_address());
            self.link(at, 4, end, target);
        }
    }

    /// For any other instruction. An operand in `fs` is from [`Self::scratch`].
    pub fn encode(&mut self, instruction: Result<Instruction, IcedError>) {
        let Ok(instruction) = instruction else {
            return self.out_of_reach = true;
        };
        let start = self.offset();
        self.reencode(&instruction);
        if instruction.segment_prefix() == Register::FS {
            let at = start + self.encoder.get_constant_offsets().displacement_offset();
            let offset = instruction.memory_displacement64() as i32 - self.scratch;
            (self.emitted.relocations).push((at, Relocation::Scratch(offset)));
        }
    }

    pub fn scratch(&self, offset: usize) -> MemoryOperand {
        let (none, at) = (Register::None, self.scratch + offset as i32);
        MemoryOperand::new(none, none, 1, at.into(), 8, false, Register::FS)
    }

    /// Stores `reg` at `offset` in the scratch area.
    pub fn save(&mut self, offset: usize, reg: Reg) {
        let at = self.scratch + offset as i32;
        asm!(self; fs mov [at], Rq(reg));
        self.relocate(4, Relocation::Scratch(offset as i32));
    }

    pub fn reload(&mut self, reg: Reg, offset: usize) {
        let at = self.scratch + offset as i32;
        asm!(self; fs mov Rq(reg), [at]);
        self.relocate(4, Relocation::Scratch(offset as i32));
    }

    /// Overwrites the top of the stack with one of the program's addresses.
    pub fn address_to_stack(&mut self, address: u64) {
        asm!(self; mov DWORD [rsp], address as i32);
        self.relocate(4, Relocation::Low(address));
        asm!(self; mov DWORD [rsp + 4], (address >> 32) as i32);
        self.relocate(4, Relocation::High(address));
    }

    /// Where a word with one of the program's addresses will be.
    pub fn literal(&mut self, address: u64) -> DynamicLabel {
        let label = self.label();
        self.tables.push((label, Table::Address(address)));
        label
    }

    pub fn table(&mut self, words: Vec<u16>) -> DynamicLabel {
        let label = self.label();
        self.tables.push((label, Table::Words(words)));
        label
    }

    /// A jump to a version, which is aimed past any such jump that the version starts with.
    pub fn jump_if(&mut self, condition: ConditionCode, version: DynamicLabel) {
        if condition == ConditionCode::None {
            asm!(self; jmp =>version);
        } else {
            // The opcodes count up from that of `jo`, in the order that iced has the conditions in.
            let opcode = self.offset() + 1;
            asm!(self; jo =>version);
            self.emitted.region.code[opcode] += condition as u8 - ConditionCode::o as u8;
        }
        let link = self.emitted.links.len() - 1;
        (self.jumps).push((self.offset(), condition == ConditionCode::None, link));
    }

    /// Records that the code can be left here for the start of the instruction with this position.
    pub fn snapshot(&mut self, address: usize, recovery: Recovery, boundary: bool) {
        let (offset, region) = (self.offset() as u32, &mut self.emitted.region);
        let last = region.snapshots.last().map(|it| it.recovery);
        let same = last.filter(|&it| region.recoveries[usize::from(it)] == recovery);
        let recovery = same.unwrap_or_else(|| {
            *self.recoveries.entry(recovery).or_insert_with(|| {
                region.recoveries.push(recovery);
                (region.recoveries.len() - 1) as u16
            })
        });
        let replaced = region.snapshots.pop_if(|last| last.offset == offset);
        region.snapshots.push(Snapshot {
            offset,
            address: address as u16,
            recovery,
            boundary: boundary || replaced.is_some_and(|last| last.boundary),
        });
    }

    pub fn trap(&mut self, trap: Trap) {
        let here = self.offset() as u32;
        self.emitted.region.traps.push((here, trap));
        asm!(self; hlt);
    }

    pub fn decline(&mut self, address: u64, why: Declined) {
        self.emitted.declined.push((address, why));
    }

    /// The region has its code and its ways out. What it was emitted from is for the caller to add.
    pub fn finish(mut self) -> Result<Emitted, OutOfReach> {
        self.emitted.region.tables = self.offset();
        for (label, table) in std::mem::take(&mut self.tables) {
            self.dynamic_label(label);
            match table {
                Table::Words(words) => words.iter().for_each(|it| self.extend(&it.to_le_bytes())),
                Table::Address(address) => {
                    self.push_i64(address as i64);
                    self.relocate(8, Relocation::Address(address));
                }
            }
        }
        let Emitted { region, links, .. } = &mut self.emitted;
        for &(link, label) in &self.labelled {
            let offset = self.labels.resolve_dynamic(label);
            links[link].target = Target::Own(offset.expect("every label is placed").0);
        }
        for &(.., link) in &self.jumps {
            if let Target::Own(offset) = links[link].target
                && let wanted = (offset + JUMP_BYTES, true)
                && let Ok(onward) = self.jumps.binary_search_by_key(&wanted, |it| (it.0, it.1))
            {
                links[link].target = links[self.jumps[onward].2].target;
            }
        }
        if self.out_of_reach {
            return Err(OutOfReach);
        }
        for link in links {
            link.aim(&mut region.code, |offset| self.origin + offset as u64)?;
        }
        Ok(self.emitted)
    }
}
