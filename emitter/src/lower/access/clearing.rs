//! Stores of zeros over several fields, which is how most new objects start.

use analysis::layout::{Field, low_bytes};
use dynasmrt::DynamicLabel;
use iced_x86::{Code, Instruction, Register};
use lifter::x86::{Reg, forms, sized};

use crate::descriptors::PoolId;
use crate::lower::inputs::Inputs;
use crate::lower::machine::{Machine, Path, Record};
use crate::lower::{control, encodings};
use crate::output::asm;

/// Zeros over `len` bytes from `offset` in an object.
pub struct Clearing {
    pub pool: PoolId,
    pub offset: usize,
    pub len: usize,
    /// The (offset, length) of what it clears in the record.
    runs: Vec<(usize, usize)>,
}

impl Clearing {
    /// There is one if zeros fit every field, and no coded one is cut.
    pub fn of(inputs: &Inputs, pool: PoolId, offset: usize, len: usize) -> Option<Self> {
        let layout = inputs.compressed(pool)?.layout;
        let (fields, end) = (layout.overlapping(offset, len), offset + len);
        let fits = |it: &Field| {
            it.constant() == 0 && (it.bytes() == 0 || it.start() >= offset && it.end() <= end)
        };
        let stored = fields.iter().filter(|field| field.bytes() > 0);
        let mut runs: Vec<_> = (stored.map(|it| (it.record_offset.into(), it.bytes()))).collect();
        runs.sort_unstable();
        runs.dedup_by(|next, run| {
            let adjacent = run.0 + run.1 == next.0;
            run.1 += if adjacent { next.1 } else { 0 };
            adjacent
        });
        (len > 0 && end <= layout.stride() && fields.iter().all(fits)).then_some(Self {
            pool,
            offset,
            len,
            runs,
        })
    }

    /// May change `record`.
    pub fn store(&self, m: &mut Machine, record: Reg) {
        for &(start, len) in &self.runs {
            let size = 1 << len.ilog2().min(3);
            for at in (0..len).step_by(size).map(|at| start + at.min(len - size)) {
                m.snapshot();
                (m.out).store_immediate(Record::at(record).operand(at), 0, size);
            }
        }
        if self.runs.is_empty() {
            encodings::touch(m, record, Record::at(record));
        }
    }
}

/// Does a masked store on `record` if it is one of `clearings`. `otherwise` expects the present state.
pub fn masked(
    m: &mut Machine,
    clearings: &[Clearing],
    [record, mask, spare]: [Reg; 3],
    otherwise: DynamicLabel,
) -> Path {
    let mut unmasked = forms::with_memory(m.node.instruction, m.out.buffer(0));
    let (from, done) = (unmasked.op_mask(), m.out.label());
    unmasked.set_op_mask(Register::None);
    m.out.encode(Ok(unmasked));
    let read_mask = Instruction::with2(Code::VEX_Kmovq_r64_kr, sized(mask, 8), from);
    m.out.encode(read_mask);
    for clearing in clearings {
        let (next, bits) = (m.out.label(), low_bytes(clearing.len / 8) as i64);
        asm!(m.out; mov Rq(spare), QWORD bits; xor Rq(spare), Rq(mask); jnz =>next);
        for at in (0..clearing.len).step_by(8) {
            let gather = Instruction::with2(Code::Or_r64_rm64, sized(spare, 8), m.out.buffer(at));
            m.out.encode(gather);
        }
        asm!(m.out; jnz =>otherwise);
        clearing.store(m, record);
        asm!(m.out; jmp =>done; =>next);
    }
    asm!(m.out; jmp =>otherwise; =>done);
    control::finish(m)
}
