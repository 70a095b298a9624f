//! Starts loading the records that the program is about to go to.
//!
//! A walk that waits for each node before it asks for the next misses the cache once per node.
//! Links that are read only after a call, or one by one in a loop, are known long before that.

use analysis::layout::{Encoding, Field};
use iced_x86::{Code, Instruction, InstructionInfoFactory, Mnemonic, Register};

use crate::effects::{CALLEE_SAVED, Control, Effects, Reg, Regs, bit};
use crate::flow::decode;
use crate::guard::Record;
use crate::versions::{Emitter, asm};
use crate::{Pass, PoolId, Program};

/// How many instructions after an access are looked at.
const REACH: usize = 32;
/// The longest lap of a loop that does little but follow links, and the most links that it picks from.
const SEARCH_LAP: u8 = 16;
const MAX_CHOICES: usize = 3;
/// About as many misses as a core can have under way.
const MAX_LINKS: usize = 16;

/// What the code after an access does with the registers of its address.
#[derive(Clone, Default)]
pub struct Outlook {
    /// The displacements of the pointers that it loads through the base, after the next call.
    after_call: Vec<i64>,
    /// It steps the base or the index on, as a loop over an array does.
    steps: bool,
}

impl Outlook {
    fn after(
        program: &dyn Program,
        access: &Instruction,
        factory: &mut InstructionInfoFactory,
    ) -> Self {
        let mut outlook = Self::default();
        let kept = !Effects::of(access, factory).writes;
        let (base, index) = (bit(access.memory_base()), bit(access.memory_index()));
        // Each path has the registers that equal the base, the index, and the calls on it.
        let mut paths: Vec<(u64, Regs, Regs, u8)> =
            vec![(access.next_ip(), base & kept, index & kept, 0)];
        for position in 0..REACH {
            let Some(&(address, mut bases, mut index, mut calls)) = paths.get(position) else {
                break;
            };
            let instruction = decode(program, address).0;
            let effects = Effects::of(&instruction, factory);
            let target = bit(instruction.op0_register());
            let by_constant = instruction.op1_register() == Register::None;
            outlook.steps |= match instruction.mnemonic() {
                Mnemonic::Add | Mnemonic::Inc => by_constant && target & (bases | index) != 0,
                Mnemonic::Lea => bit(instruction.memory_base()) & index != 0,
                _ => false,
            };
            if effects.operand.is_some() && bit(instruction.memory_base()) & bases != 0 {
                match calls {
                    // That access is nearer to the call, and will do the same.
                    0 => bases = 0,
                    1 if is_pointer_load(&instruction) => {
                        (outlook.after_call).push(instruction.memory_displacement64() as i64)
                    }
                    _ => {}
                }
            }
            let copies = matches!(instruction.code(), Code::Mov_r64_rm64 | Code::Mov_rm64_r64)
                && bit(instruction.op1_register()) & bases != 0;
            let kept = match effects.control {
                Control::Call => CALLEE_SAVED,
                _ => !effects.writes,
            };
            bases = bases & kept | if copies { target } else { 0 };
            index &= kept;
            calls += u8::from(effects.control == Control::Call);
            let (next, destination) = (instruction.next_ip(), instruction.near_branch_target());
            let successors = match effects.control {
                _ if bases | index == 0 => [None, None],
                Control::Next | Control::Call => [Some(next), None],
                Control::Jump => [Some(destination), None],
                Control::Branch => [Some(next), Some(destination)],
                _ => [None, None],
            };
            for to in successors.into_iter().flatten() {
                if !paths.iter().any(|path| path.0 == to && path.3 == calls) {
                    paths.push((to, bases, index, calls));
                }
            }
        }
        outlook
    }
}

fn is_pointer_load(instruction: &Instruction) -> bool {
    let conditional = instruction.condition_code() != iced_x86::ConditionCode::None;
    instruction.op0_register().is_gpr64()
        && (instruction.mnemonic() == Mnemonic::Mov || conditional)
        && bit(instruction.memory_index()) == 0
}

fn target_of(link: &Field) -> Option<PoolId> {
    match link.encoding {
        Encoding::Index { target, .. } => Some(target),
        _ => None,
    }
}

impl Emitter<'_> {
    fn outlook(&mut self) -> &Outlook {
        let (program, access) = (self.program, &self.node().instruction);
        (self.outlooks.entry(access.ip()))
            .or_insert_with(|| Outlook::after(program, access, &mut self.factory))
    }

    /// The index fields of a pool that lead to records.
    fn links(&mut self, pool: PoolId) -> Vec<Field> {
        let is_link = |field: &&Field| match field.encoding {
            Encoding::Index { target, bytes, .. } => {
                bytes == 4 && self.program.compressed(target).is_some()
            }
            _ => false,
        };
        let fields = self.program.compressed(pool).map(|it| it.layout.fields());
        let fields = fields.filter(|_| self.options.has(Pass::Prefetch));
        fields
            .into_iter()
            .flatten()
            .filter(is_link)
            .copied()
            .collect()
    }

    /// The array of links that the current instruction loads from `offset`, if a loop goes through it.
    pub fn walked_links(&mut self, pool: PoolId, offset: usize) -> Vec<Field> {
        if self.node().instruction.code() != Code::Mov_r64_rm64 {
            return Vec::new();
        }
        let links = self.links(pool);
        let mut arrays =
            links.chunk_by(|a, b| a.end() == b.start() && target_of(a) == target_of(b));
        let array = arrays.find(|array| array.iter().any(|link| link.start() == offset));
        let array = array.filter(|array| array.len() > 1 && self.outlook().steps);
        array
            .into_iter()
            .flatten()
            .take(MAX_LINKS)
            .copied()
            .collect()
    }

    /// The links that a search may follow instead of the one at `offset`, or come back for. Those
    /// with outliers mostly lead back, to a header.
    fn other_links(&mut self, pool: PoolId, offset: usize) -> Vec<Field> {
        let (node, mut links) = (self.node(), self.links(pool));
        let is_search = node.lap.is_some_and(|lap| lap <= SEARCH_LAP)
            && node.instruction.code() == Code::Mov_r64_rm64
            && node.instruction.memory_index() == Register::None
            && links.len() <= MAX_CHOICES
            && links.iter().any(|link| link.start() == offset)
            && links.iter().all(|link| target_of(link) == Some(pool));
        links.retain(|link| {
            is_search
                && matches!(
                    link.encoding,
                    Encoding::Index {
                        outliers: false,
                        ..
                    }
                )
        });
        links
    }

    /// Prefetches what follows from an access at `offset`. `record` is the start of its record.
    pub fn prefetch_links(&mut self, pool: PoolId, offset: usize, record: Record) {
        let mut links = self.walked_links(pool, offset);
        if links.first().is_none_or(|first| first.start() != offset) {
            links = self.other_links(pool, offset);
            let start = offset as i64 - self.node().instruction.memory_displacement64() as i64;
            for link in self.links(pool) {
                if !links.contains(&link)
                    && self
                        .outlook()
                        .after_call
                        .contains(&(link.start() as i64 - start))
                {
                    links.push(link);
                }
            }
            links.retain(|link| link.start() != offset);
        }
        self.prefetch(&links, record);
    }

    /// Prefetches `links` on the first turn of their loop, when `position` equals `first`.
    pub fn prefetch_array(
        &mut self,
        links: &[Field],
        record: Record,
        [position, spare]: [Reg; 2],
        first: i32,
    ) {
        let done = self.label();
        asm!(self; cmp Rd(position), first; jne =>done);
        self.prefetch_with(spare, links, record);
        asm!(self; =>done);
    }

    fn prefetch(&mut self, links: &[Field], record: Record) {
        // Saving the flags would cost more than a prefetch is sure to gain.
        if !links.is_empty() && (self.node().before.flags == 0 || self.state.flags_saved) {
            let child = self.temporary();
            self.prefetch_with(child, links, record);
            self.release(child);
        }
    }

    fn prefetch_with(&mut self, child: Reg, links: &[Field], record: Record) {
        for link in links {
            let Some(target) = target_of(link) else {
                continue;
            };
            self.snapshot();
            self.load_bytes(child, record.operand(link.record_offset.into()), 4);
            // A prefetch never faults, but one of an unmapped page walks the page tables each time.
            asm!(self; cmp Rd(child), 1; adc Rd(child), 0);
            self.index_to_record(child, child, target);
            let bytes = self.generation(target).layout.record_bytes();
            for offset in [0, bytes.min(64) - 1]
                .into_iter()
                .take(1 + usize::from(bytes > 16))
            {
                let address = Record::at(child).operand(offset);
                self.encode(Instruction::with1(Code::Prefetcht0_m8, address));
            }
        }
    }
}
