//! Between addresses and indices. The way to an index is the `isComp` test as well.

use analysis::layout::WINDOW_BITS;
use dynasmrt::DynamicLabel;
use iced_x86::{MemoryOperand, Register};
use lifter::x86::{Reg, has, sized};

use super::registers::PARKED;
use super::{Machine, Path};
use crate::descriptors::{KEPT_BITS, OUTLIER_BIT, PoolId, at, reciprocal, shed_bits};
use crate::output::asm;
use crate::version::Holds;

impl Machine<'_> {
    /// Computes the operand's address, plus `adjustment`.
    pub fn effective_address(&mut self, to: Reg, adjustment: i64) {
        let it = &self.node.instruction;
        let distance = self.node.displacement() + adjustment;
        if let (Some(base), None, 0) = (self.node.base(), self.node.index(), distance) {
            return self.out.add_constant(to, base, 0);
        }
        let (base, index, scale) = (it.memory_base(), it.memory_index(), it.memory_index_scale());
        let size = u32::from(distance != 0);
        let operand = MemoryOperand::new(base, index, scale, distance, size, false, Register::None);
        self.out.load_address(to, operand);
    }

    /// In one instruction at most, which may free the flags.
    pub fn multiply(&mut self, to: Reg, from: Reg, factor: usize) {
        let (index, scale) = (sized(from, 8), factor as u32);
        let sum = match factor {
            1 => return self.out.add_constant(to, from, 0),
            2 | 3 | 5 | 9 => MemoryOperand::with_base_index_scale(index, index, scale - 1),
            4 | 8 => MemoryOperand::with_index_scale_displ_size(index, scale, 0, 8),
            _ => {
                self.free_flags();
                if !factor.is_power_of_two() {
                    return asm!(self.out; imul Rq(to), Rq(from), factor as i32);
                }
                self.out.add_constant(to, from, 0);
                return asm!(self.out; shl Rq(to), factor.ilog2() as i8);
            }
        };
        self.out.load_address(to, sum);
    }

    /// Turns a distance from an object into a count of strides, or into something huge.
    pub fn divide_exactly(&mut self, reg: Reg, pool: PoolId) {
        let stride = self.stride(pool);
        if !stride.is_power_of_two() {
            asm!(self.out; imul Rq(reg), [at::inverse(pool)]);
        }
        asm!(self.out; ror Rq(reg), stride.trailing_zeros() as i8);
    }

    /// Turns the address in `reg` into its index, or jumps unless it starts an object of this
    /// generation. One comparison tests the pool, the offset and `isComp`.
    pub fn test_index(&mut self, reg: Reg, pool: PoolId, otherwise: DynamicLabel) {
        let limit = at::limit(self.inputs.generation(pool).generation);
        asm!(self.out; sub Rq(reg), [at::base(pool)]);
        self.divide_exactly(reg, pool);
        asm!(self.out; cmp Rq(reg), [limit]; jae =>otherwise);
    }

    /// Like [`Self::test_index`], but leaves the record's address.
    pub fn test_object(&mut self, reg: Reg, pool: PoolId, otherwise: DynamicLabel) {
        self.test_index(reg, pool, otherwise);
        self.index_to_record(reg, reg, pool);
    }

    /// Like [`Self::test_object`] for an address anywhere inside an object: leaves its offset in
    /// `address` and the record's address in `record`.
    pub fn test_interior(&mut self, regs: [Reg; 3], pool: PoolId, otherwise: DynamicLabel) {
        let ([address, record, spare], stride) = (regs, self.stride(pool));
        let limit = at::limit(self.inputs.generation(pool).generation);
        asm!(self.out; sub Rq(address), [at::base(pool)]; mov Rq(record), Rq(address));
        if stride.is_power_of_two() {
            asm!(self.out; shr Rq(record), stride.ilog2() as i8; and Rd(address), stride as i32 - 1);
        } else {
            let shed = shed_bits(stride as u64);
            asm!(self.out
                ; mov Rq(spare), Rq(address)
                ; shr Rq(spare), (KEPT_BITS + shed) as i8
                ; jnz =>otherwise
                ; shr Rq(record), shed as i8
                ; imul Rq(record), [at::reciprocal(pool)]
                ; shr Rq(record), reciprocal(stride as u64).1 as i8
                ; imul Rq(spare), Rq(record), stride as i32
                ; sub Rq(address), Rq(spare)
            );
        }
        asm!(self.out; cmp Rq(record), [limit]; jae =>otherwise);
        self.index_to_record(record, record, pool);
    }

    pub fn index_to_address(&mut self, reg: Reg) {
        if let Some(pool) = self.state.index_in(reg) {
            self.free_flags();
            let nullable = !has(self.state.non_null, reg);
            self.decode_index(reg, pool, self.state.may_be_outlier(reg), nullable);
            self.state.set(reg, Holds::Plain);
            self.state.tested = self.state.tested.filter(|&tested| tested != reg);
        }
    }

    /// Makes sure that `reg` is a true index. An outlier becomes an address, and the current
    /// instruction starts again, so nothing of it may have been done.
    pub fn exclude_outlier(&mut self, reg: Reg) {
        if self.state.may_be_outlier(reg) {
            self.free_flags();
            let outlier = self.cold(move |m| {
                m.decode_outlier(reg);
                m.state.set(reg, Holds::Plain);
                m.state.tested = None;
                Path::Restarts
            });
            asm!(self.out; test Rd(reg), Rd(reg); js =>outlier);
            self.state.outliers &= !(1 << reg);
        }
    }

    pub fn decode_index(&mut self, reg: Reg, pool: PoolId, outliers: bool, nullable: bool) {
        let (done, base) = (self.out.label(), at::base(pool));
        if outliers {
            let outlier = self.cold(move |m| {
                m.decode_outlier(reg);
                asm!(m.out; jmp =>done);
                Path::Ended
            });
            asm!(self.out; test Rd(reg), Rd(reg); js =>outlier);
        }
        self.multiply(reg, reg, self.stride(pool));
        asm!(self.out; add Rq(reg), [base]);
        if nullable {
            asm!(self.out; cmp Rq(reg), [base]; cmove Rq(reg), [at::ZERO]);
        }
        asm!(self.out; =>done);
    }

    fn decode_outlier(&mut self, code: Reg) {
        let spare = Reg::from(code == 0);
        self.out.save(PARKED, spare);
        asm!(self.out; btr Rd(code), BYTE OUTLIER_BIT as i8);
        self.decode_window(code, spare);
        self.out.reload(spare, PARKED);
    }

    pub fn decode_window(&mut self, code: Reg, spare: Reg) {
        asm!(self.out
            ; mov Rd(spare), Rd(code)
            ; shr Rd(spare), WINDOW_BITS as i8
            ; add Rq(code), [Rq(spare) * 8 + at::WINDOW_DELTAS]
        );
    }
}
