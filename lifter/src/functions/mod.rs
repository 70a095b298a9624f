//! The functions of a file.
//!
//! Entries come from the unwind table, symbols and the loader's entry points, and then from the
//! calls and code addresses met in those functions. A function is walked again when one of its
//! callees turns out never to return, since the code after such a call belongs to another path.

pub(crate) mod callee;
pub mod cfg;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use iced_x86::{
    Decoder, DecoderOptions, Instruction, InstructionInfoFactory, InstructionInfoOptions, Mnemonic,
    OpKind,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::elf::image::{Image, Pointer};
use crate::elf::unwind::{self, Extent};
use crate::error::Error;
use crate::model;
use crate::x86::jump_table::Table;
use crate::x86::{self, AnyRegs, CALLER_SAVED, any_bit};
use cfg::{Callee, Cfg, Search};

/// Walks may visit this many instructions for each byte of code. Compiled code needs under one.
const STEPS_PER_BYTE: usize = 8;

struct Found<'a> {
    cfg: Cfg<'a>,
    callees: Vec<u64>,
    /// The caller-saved registers that a call may change. GCC's callers rely on the others.
    clobbers: AnyRegs,
}

pub struct Program<'a> {
    image: Image<'a>,
    extents: Vec<Extent>,
    /// Every address that code or a relocation mentions, sorted.
    referenced: Vec<u64>,
    entries: BTreeSet<u64>,
    functions: BTreeMap<u64, Found<'a>>,
    never_return: FxHashSet<u64>,
}

impl<'a> Program<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self, Error> {
        let image = Image::parse(file)?;
        let mut program = Program {
            extents: unwind::extents(&image)?,
            image,
            referenced: Vec::new(),
            entries: BTreeSet::new(),
            functions: BTreeMap::new(),
            never_return: FxHashSet::default(),
        };
        program.sweep();
        program.find_functions()?;
        program.find_clobbers();
        Ok(program)
    }

    pub fn image(&self) -> &Image<'a> {
        &self.image
    }

    /// The entry of each function, in address order.
    pub fn functions(&self) -> impl ExactSizeIterator<Item = u64> {
        self.functions.keys().copied()
    }

    pub fn cfg(&self, entry: u64) -> Option<&Cfg<'a>> {
        self.functions.get(&entry).map(|found| &found.cfg)
    }

    /// The entry of a function that holds the byte at `address`.
    pub fn function_containing(&self, address: u64) -> Option<u64> {
        // The nearest entry below is right, except in a `.cold` part.
        let below = self.functions.range(..=address).rev();
        let mut functions = below.chain(self.functions.range(address..));
        let holds = |block: &cfg::Block| block.code.contains(&address);
        functions.find_map(|(&entry, found)| found.cfg.blocks.iter().any(holds).then_some(entry))
    }

    /// The callee's symbol, if it has one.
    pub fn name(&self, callee: Callee<'a>) -> Option<&'a str> {
        callee.name(&self.image)
    }

    pub fn instructions(&self, code: Range<u64>) -> impl Iterator<Item = Instruction> + use<'a> {
        let decoder = self.decoder(code.start).into_iter();
        decoder.take_while(move |instruction| instruction.ip() < code.end)
    }

    /// The instruction at `address`, in Intel syntax, with the name of what it calls.
    pub fn disassemble(&self, address: u64) -> String {
        callee::disassemble(&self.image, address)
    }

    pub(crate) fn callee(&self, instruction: &Instruction) -> Callee<'a> {
        Callee::of(&self.image, instruction)
    }

    /// What runs when `address` is called: the function there, or the one a PLT stub jumps to.
    pub fn callee_at(&self, address: u64) -> Callee<'a> {
        Callee::at(&self.image, address)
    }

    /// Whether it is code, and no PLT stub.
    fn is_own_code(&self, address: u64) -> bool {
        self.callee_at(address) == Callee::Function(address)
    }

    pub(crate) fn decoder(&self, address: u64) -> Decoder<'a> {
        let code = self.image.bytes_at(address);
        Decoder::with_ip(64, code, address, DecoderOptions::NONE)
    }

    pub(crate) fn returns(&self, callee: Callee<'a>) -> bool {
        !self.name(callee).is_some_and(model::never_returns)
            && !matches!(callee, Callee::Function(at) if self.never_return.contains(&at))
    }

    pub(crate) fn clobbers(&self, callee: Callee) -> AnyRegs {
        match callee {
            Callee::Function(at) => self.functions.get(&at).map(|found| found.clobbers),
            _ => None,
        }
        .unwrap_or(CALLER_SAVED)
    }

    pub(crate) fn is_entry(&self, address: u64) -> bool {
        self.entries.contains(&address)
    }

    fn extent(&self, address: u64) -> Option<&Extent> {
        let next = (self.extents).partition_point(|extent| extent.range.end <= address);
        (self.extents.get(next)).filter(|extent| extent.range.start <= address)
    }

    /// Where straight-line code from `address` must stop: its extent's end, or the next entry.
    pub(crate) fn end_of_code(&self, address: u64) -> u64 {
        match self.extent(address) {
            Some(extent) => extent.range.end,
            None => (self.entries.range(address + 1..).next()).map_or(u64::MAX, |&next| next),
        }
    }

    fn next_referenced(&self, address: u64) -> u64 {
        let next = self.referenced.partition_point(|&it| it <= address);
        self.referenced.get(next).copied().unwrap_or(u64::MAX)
    }

    /// The distinct targets of the jump at `jump`, in the function that starts at `entry`.
    fn cases(&self, table: &Table, jump: u64, entry: u64) -> Vec<u64> {
        let image = self.image();
        let target = |slot| match table.relative_to {
            Some(_) => table.at_distance(image.bytes_at(slot)),
            None => match image.pointer_at(slot)? {
                Pointer::Local(address) => Some(address),
                Pointer::Import(_) => None,
            },
        };
        let mut targets: Vec<u64> = (table.address..self.next_referenced(table.address))
            .step_by(table.entry_bytes())
            .map_while(target)
            // An unreachable case points just past the function's last instruction.
            .filter(|&target| target != self.end_of_code(jump))
            .take_while(|&target| self.can_be_case(target, jump, entry))
            .collect();
        targets.sort_unstable();
        targets.dedup();
        targets
    }

    /// Whether a jump table of the function at `entry` can lead from `jump` to `target`.
    fn can_be_case(&self, target: u64, jump: u64, entry: u64) -> bool {
        if !self.image.is_code(target) || self.is_entry(target) && self.extent(target).is_none() {
            return false;
        }
        let end = self.end_of_code(target);
        match self.extent(target) {
            Some(extent) if extent.is_part => true,
            // A part that needs no stack looks like a function, but lies before its parent.
            Some(extent) if target < entry && target != extent.range.start => true,
            _ => {
                target != entry && (end == self.end_of_code(jump) || end == self.end_of_code(entry))
            }
        }
    }

    /// The code address that an instruction puts in a register or in memory.
    pub(crate) fn code_taken(&self, instruction: &Instruction) -> Option<u64> {
        let address = match instruction.mnemonic() {
            Mnemonic::Lea if instruction.is_ip_rel_memory_operand() => {
                instruction.ip_rel_memory_address()
            }
            Mnemonic::Mov => self.absolute_immediate(instruction)?,
            _ => return None,
        };
        self.image.is_code(address).then_some(address)
    }

    fn absolute_immediate(&self, instruction: &Instruction) -> Option<u64> {
        use OpKind::{Immediate32, Immediate32to64, Immediate64};
        let (Immediate32 | Immediate32to64 | Immediate64) = instruction.op1_kind() else {
            return None;
        };
        Some(instruction.immediate(1)).filter(|&number| self.image.is_absolute_address(number))
    }

    /// Decodes all the code in address order, for the addresses that it mentions, and for the
    /// `.cold` parts that give themselves away only by jumping into the middle of their parent.
    fn sweep(&mut self) {
        let mut referenced: Vec<u64> = self.image.relocated_addresses().collect();
        let mut called = FxHashSet::default();
        let mut parts = Vec::new();
        for code in &self.image.code {
            let first = (self.extents).partition_point(|extent| extent.range.start < code.start);
            let starts = self.extents[first..].iter().map(|it| it.range.start);
            let mut start = code.start;
            // Decoding restarts at each extent, so data among the code misleads it only briefly.
            for end in starts.take_while(|&it| it < code.end).chain([code.end]) {
                for instruction in self.instructions(start..end) {
                    let target = instruction.near_branch_target();
                    let displacement = instruction.memory_displacement64();
                    if instruction.is_call_near() {
                        called.insert(target);
                    } else if target != 0 {
                        let is_in_middle = |it: &Extent| it.range.start != target;
                        if target > end
                            && self.extent(instruction.ip()).is_some()
                            && self.extent(target).is_some_and(is_in_middle)
                            && self.is_own_code(target)
                        {
                            parts.push(start);
                        }
                    } else if instruction.is_ip_rel_memory_operand()
                        || self.image.is_absolute_address(displacement)
                    {
                        referenced.push(displacement);
                    }
                    referenced.extend(self.absolute_immediate(&instruction));
                }
                start = end;
            }
        }
        referenced.sort_unstable();
        referenced.dedup();
        for extent in &mut self.extents {
            let start = extent.range.start;
            let named_cold = self.image.symbol(start).map(|name| name.contains(".cold"));
            let looks_cold = extent.is_part
                || parts.binary_search(&start).is_ok() && referenced.binary_search(&start).is_err();
            extent.is_part = named_cold.unwrap_or(looks_cold) && !called.contains(&start);
        }
        self.referenced = referenced;
    }

    /// Whether an address that is taken, not called, starts a function. Labels are taken too.
    fn can_be_entry(&self, address: u64) -> bool {
        (self.extent(address)).is_none_or(|it| it.range.start == address && !it.is_part)
    }

    fn find_functions(&mut self) -> Result<(), Error> {
        let starts = self.extents.iter().map(|extent| extent.range.start);
        let named = self.image.named_addresses();
        let mut pending: BTreeSet<u64> = (starts.chain(named))
            .chain(self.image.relocated_addresses())
            .filter(|&address| self.can_be_entry(address))
            .chain(self.image.entries.iter().copied())
            .filter(|&address| self.is_own_code(address))
            .collect();
        self.entries = pending.clone();

        let code_bytes: u64 = self.image.code.iter().map(|it| it.end - it.start).sum();
        let mut budget = code_bytes as usize * STEPS_PER_BYTE + (1 << 16);
        let mut callers: FxHashMap<u64, Vec<u64>> = FxHashMap::default();
        // Working in rounds walks a function once for all the callees that a round finds out.
        while !pending.is_empty() {
            let mut stopped = Vec::new();
            let mut next = BTreeSet::new();
            for &entry in &pending {
                let search = Search::from_entry(self, entry);
                budget = (budget.checked_sub(search.instruction_count())).ok_or(Error::Tangled)?;
                let cfg = search.to_cfg();
                let Search {
                    mut callees,
                    taken,
                    calls_unknown,
                    returns,
                    ..
                } = search;
                callees.sort_unstable();
                callees.dedup();
                let taken = taken.into_iter().filter(|&it| self.can_be_entry(it));
                let met: Vec<u64> = taken.chain(callees.iter().copied()).collect();
                for address in met {
                    if self.is_own_code(address) && self.entries.insert(address) {
                        next.insert(address);
                    }
                }
                if !self.functions.contains_key(&entry) {
                    for &callee in &callees {
                        callers.entry(callee).or_default().push(entry);
                    }
                }
                if !returns && self.never_return.insert(entry) {
                    stopped.push(entry);
                }
                let found = Found {
                    cfg,
                    callees,
                    clobbers: if calls_unknown { CALLER_SAVED } else { 0 },
                };
                self.functions.insert(entry, found);
            }
            next.extend(stopped.iter().filter_map(|it| callers.get(it)).flatten());
            pending = next;
        }
        Ok(())
    }

    fn find_clobbers(&mut self) {
        let mut factory = InstructionInfoFactory::new();
        let mut callers: FxHashMap<u64, Vec<u64>> = FxHashMap::default();
        let mut pending = Vec::new();
        for (&entry, found) in &self.functions {
            let mut written = found.clobbers;
            let blocks = found.cfg.blocks.iter();
            for instruction in blocks.flat_map(|block| self.instructions(block.code.clone())) {
                if written == CALLER_SAVED {
                    break;
                }
                let options = InstructionInfoOptions::NO_MEMORY_USAGE;
                for used in factory.info_options(&instruction, options).used_registers() {
                    if x86::may_write(used.access()) {
                        written |= any_bit(used.register()) & CALLER_SAVED;
                    }
                }
            }
            pending.push((entry, written));
            for &callee in &found.callees {
                callers.entry(callee).or_default().push(entry);
            }
        }
        for found in self.functions.values_mut() {
            found.clobbers = 0;
        }
        while let Some((entry, written)) = pending.pop() {
            let Some(found) = self.functions.get_mut(&entry) else {
                continue;
            };
            if found.clobbers & written != written {
                found.clobbers |= written;
                let callers = callers.get(&entry).into_iter().flatten();
                pending.extend(callers.map(|&caller| (caller, found.clobbers)));
            }
        }
    }
}
