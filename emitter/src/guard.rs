//! From a pointer to its record: the `isComp` test, and record addressing.

use dynasmrt::DynamicLabel;
use iced_x86::{Code, Instruction, MemoryOperand, Register};

use crate::descriptors::{SLOT_BITS, at, reciprocal};
use crate::effects::{Reg, sized};
use crate::registers::Lifetime;
use crate::state::Holds;
use crate::versions::{Emitter, asm};
use crate::{Compressed, Pass, PoolId};

/// A record's address, as an operand.
#[derive(Clone, Copy)]
pub struct Record {
    pub base: Reg,
    pub index: Option<(Reg, u32)>,
    pub displacement: i64,
}

impl Record {
    pub fn at(base: Reg) -> Self {
        Self {
            base,
            index: None,
            displacement: 0,
        }
    }

    pub fn operand(self, offset: usize) -> MemoryOperand {
        let (index, scale) = self
            .index
            .map_or((Register::None, 1), |(reg, scale)| (sized(reg, 8), scale));
        let displacement = self.displacement + offset as i64;
        MemoryOperand::new(
            sized(self.base, 8),
            index,
            scale,
            displacement,
            u32::from(displacement != 0),
            false,
            Register::None,
        )
    }
}

impl<'a> Emitter<'a> {
    /// For a pool that the state names, which it does only for compressed ones.
    pub fn generation(&mut self, pool: PoolId) -> Compressed<'a> {
        self.compressed(pool)
            .expect("pools do not switch during emission")
    }

    pub fn pool_base(&mut self, pool: PoolId) -> i32 {
        at::pool_base(self.generation(pool).generation)
    }

    /// Computes the operand's address, plus `adjustment`.
    pub fn effective_address(&mut self, to: Reg, adjustment: i64) {
        let instruction = &self.node().instruction;
        let displacement = instruction.memory_displacement64() as i64 + adjustment;
        let operand = MemoryOperand::new(
            instruction.memory_base(),
            instruction.memory_index(),
            instruction.memory_index_scale(),
            displacement,
            u32::from(displacement != 0),
            false,
            Register::None,
        );
        self.encode(Instruction::with2(Code::Lea_r64_m, sized(to, 8), operand));
    }

    /// Turns a distance from an object into a count of strides, or into something huge.
    pub fn divide_exactly(&mut self, reg: Reg, pool: PoolId) {
        let stride = self.program.stride(pool);
        if !stride.is_power_of_two() {
            asm!(self; imul Rq(reg), [at::inverse(pool)]);
        }
        asm!(self; ror Rq(reg), stride.trailing_zeros() as i8);
    }

    /// Turns the address in `reg` into its record's, or jumps unless it starts an object of this
    /// generation. One comparison tests the pool, the offset and `isComp`.
    pub fn test_object(&mut self, reg: Reg, pool: PoolId, otherwise: DynamicLabel) {
        let limit = at::limit(self.generation(pool).generation);
        asm!(self; sub Rq(reg), [at::base(pool)]);
        self.divide_exactly(reg, pool);
        asm!(self; cmp Rq(reg), [limit]; jae =>otherwise);
        self.index_to_record(reg, reg, pool);
    }

    /// Like [`Self::test_object`] for an address anywhere inside an object: leaves its offset in
    /// `address` and the record's address in `record`.
    pub fn test_interior(
        &mut self,
        [address, record, spare]: [Reg; 3],
        pool: PoolId,
        otherwise: DynamicLabel,
    ) {
        let limit = at::limit(self.generation(pool).generation);
        let stride = self.program.stride(pool);
        asm!(self; sub Rq(address), [at::base(pool)]; mov Rq(record), Rq(address));
        if stride.is_power_of_two() {
            asm!(self; shr Rq(record), stride.ilog2() as i8; and Rd(address), stride as i32 - 1);
        } else {
            asm!(self
                ; mov Rq(spare), Rq(address)
                ; shr Rq(spare), SLOT_BITS as i8
                ; jnz =>otherwise
                ; shr Rq(record), 4
                ; imul Rq(record), [at::reciprocal(pool)]
                ; shr Rq(record), reciprocal(stride as u64).1 as i8
                ; imul Rq(spare), Rq(record), stride as i32
                ; sub Rq(address), Rq(spare)
            );
        }
        asm!(self; cmp Rq(record), [limit]; jae =>otherwise);
        self.index_to_record(record, record, pool);
    }

    pub fn index_to_record(&mut self, to: Reg, index: Reg, pool: PoolId) {
        let bytes = self.generation(pool).layout.record_bytes();
        let scale = 1 << bytes.trailing_zeros().min(3);
        let base = self.state.holder(Holds::Base(pool));
        let lea = |emitter: &mut Self, base: Reg, index: Reg, scale: usize| {
            let sum = Record {
                base,
                index: Some((index, scale as u32)),
                displacement: 0,
            };
            emitter.encode(Instruction::with2(
                Code::Lea_r64_m,
                sized(to, 8),
                sum.operand(0),
            ));
        };
        match (base, bytes / scale) {
            (Some(base), 1) => lea(self, base, index, scale),
            (Some(base), odd @ (2 | 3 | 5 | 9)) => {
                lea(self, index, index, odd - 1);
                lea(self, base, to, scale);
            }
            _ => {
                let pool_base = self.pool_base(pool);
                self.free_flags();
                self.multiply(to, index, bytes);
                asm!(self; add Rq(to), [pool_base]);
            }
        }
    }

    /// The register with the pool's `PoolBase`, which a loop is worth setting one aside for.
    fn base_register(&mut self, pool: PoolId) -> Option<Reg> {
        let holder = self.state.holder(Holds::Base(pool)).or_else(|| {
            let bytes = self.generation(pool).layout.record_bytes();
            let scales = matches!(bytes >> bytes.trailing_zeros().min(3), 1 | 2 | 3 | 5 | 9);
            let hoisted = scales
                && self.node().in_loop
                && self.options.has(Pass::HoistBase)
                && self.has_lasting_register();
            let reg = hoisted.then(|| self.take_register(Lifetime::Lasting))?;
            let pool_base = self.pool_base(pool);
            asm!(self; mov Rq(reg), [pool_base]);
            self.state.set(reg, Holds::Base(pool));
            Some(reg)
        })?;
        self.pinned |= 1 << holder;
        Some(holder)
    }

    /// The register with the record of the object that `pointer` is known to point into.
    pub fn record_register(&mut self, pointer: Reg) -> Reg {
        if let Some((holder, ..)) = self.state.record_of(pointer) {
            self.pinned |= 1 << holder;
            return holder;
        }
        let pool = self
            .state
            .index_in(pointer)
            .expect("a known pointer is an index or has a record");
        self.base_register(pool);
        let holder = self.record_holder(1 << pointer);
        self.index_to_record(holder, pointer, pool);
        self.state.set(
            holder,
            Holds::Record {
                of: 1 << pointer,
                pool,
                offset: 0,
            },
        );
        holder
    }

    /// Like [`Self::record_register`], but needs none where the index can be scaled in place.
    pub fn record(&mut self, pointer: Reg) -> Record {
        if let Some(pool) = self.state.index_in(pointer)
            && let bytes @ (1 | 2 | 4 | 8) = self.generation(pool).layout.record_bytes()
            && let Some(base) = self.base_register(pool)
        {
            return Record {
                base,
                index: Some((pointer, bytes as u32)),
                displacement: 0,
            };
        }
        Record::at(self.record_register(pointer))
    }
}
