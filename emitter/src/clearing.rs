//! Stores of zeros over several fields, which is how most new objects start.

use analysis::layout::{Field, low_bytes};
use dynasmrt::DynamicLabel;
use iced_x86::{Code, Instruction, Mnemonic, Register};

use crate::PoolId;
use crate::access::with_memory;
use crate::effects::{Reg, sized};
use crate::guard::Record;
use crate::versions::{Emitter, Path, asm};

/// Zeros over `len` bytes from `offset` in an object.
#[derive(Clone)]
pub struct Clearing {
    pub pool: PoolId,
    pub offset: usize,
    pub len: usize,
    /// The (offset, length) of what it clears in the record.
    runs: Vec<(usize, usize)>,
}

/// With AVX-512, libc's `memset` stores a short block with a mask of its bytes.
pub fn is_byte_masked_store(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Vmovdqu8
        && instruction.has_op_mask()
        && instruction.op1_register() != Register::None
}

impl Emitter<'_> {
    /// `None` unless zeros fit every field, and no coded one is cut.
    pub fn clearing(&mut self, pool: PoolId, offset: usize, len: usize) -> Option<Clearing> {
        let layout = self.compressed(pool)?.layout;
        let fields = layout.overlapping(offset, len);
        let fits = |field: &Field| {
            field.constant() == 0
                && (field.bytes() == 0 || field.start() >= offset && field.end() <= offset + len)
        };
        (len > 0 && offset + len <= layout.stride() && fields.iter().all(fits)).then_some(())?;
        let mut runs: Vec<_> = fields
            .iter()
            .filter(|field| field.bytes() > 0)
            .map(|field| (usize::from(field.record_offset), field.bytes()))
            .collect();
        runs.sort_unstable();
        runs.dedup_by(|next, run| {
            let adjacent = run.0 + run.1 == next.0;
            run.1 += if adjacent { next.1 } else { 0 };
            adjacent
        });
        Some(Clearing {
            pool,
            offset,
            len,
            runs,
        })
    }

    /// May change `record`.
    pub fn store_zeros(&mut self, clearing: &Clearing, record: Reg) {
        for &(start, len) in &clearing.runs {
            let size = 1 << len.ilog2().min(3);
            for at in (0..len).step_by(size).map(|at| at.min(len - size)) {
                self.snapshot();
                self.store_immediate(Record::at(record).operand(start + at), 0, size);
            }
        }
        if clearing.runs.is_empty() {
            self.touch(record, Record::at(record));
        }
    }

    /// What the current instruction, a masked store, may clear from `offset`: any number of whole
    /// words, the most first.
    pub fn masked_clearings(&mut self, pool: PoolId, offset: usize) -> Vec<Clearing> {
        let lens = (1..=self.operand().size / 8).rev().map(|words| 8 * words);
        lens.filter_map(|len| self.clearing(pool, offset, len))
            .collect()
    }

    /// Does a masked store on `record` if it is one of `clearings`. `otherwise` expects the present state.
    pub fn masked_clear(
        &mut self,
        clearings: &[Clearing],
        [record, mask, spare]: [Reg; 3],
        otherwise: DynamicLabel,
    ) -> Path {
        let instruction = self.node().instruction;
        let mut unmasked = with_memory(instruction, self.buffer(0));
        unmasked.set_op_mask(Register::None);
        self.encode(Ok(unmasked));
        let read_mask = Code::VEX_Kmovq_r64_kr;
        self.encode(Instruction::with2(
            read_mask,
            sized(mask, 8),
            instruction.op_mask(),
        ));
        let done = self.label();
        for clearing in clearings {
            let next = self.label();
            let bits = low_bytes(clearing.len / 8) as i64;
            asm!(self; mov Rq(spare), QWORD bits; xor Rq(spare), Rq(mask); jnz =>next);
            for at in (0..clearing.len).step_by(8) {
                self.encode(Instruction::with2(
                    Code::Or_r64_rm64,
                    sized(spare, 8),
                    self.buffer(at),
                ));
            }
            asm!(self; jnz =>otherwise);
            self.store_zeros(clearing, record);
            asm!(self; jmp =>done; =>next);
        }
        asm!(self; jmp =>otherwise; =>done);
        self.finish()
    }
}
