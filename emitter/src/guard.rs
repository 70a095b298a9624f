//! From a pointer to its record: the `isComp` test, and record addressing.

use dynasmrt::DynamicLabel;
use iced_x86::{Code, Instruction, MemoryOperand, Register};

use crate::descriptors::{SLOT_BITS, at, reciprocal};
use crate::effects::{Reg, number, sized};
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

    fn relative(base: Reg, index: Reg, scale: usize) -> Self {
        Self {
            index: Some((index, scale as u32)),
            ..Self::at(base)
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
        if let (Some(base), Register::None, 0) = (
            number(instruction.memory_base()),
            instruction.memory_index(),
            displacement,
        ) {
            return self.add_constant(to, base, 0);
        }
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

    /// Keeps the flags. A plain move takes no execution unit, unlike `lea`.
    pub fn add_constant(&mut self, to: Reg, from: Reg, constant: i32) {
        if constant != 0 {
            asm!(self; lea Rq(to), [Rq(from) + constant]);
        } else if to != from {
            asm!(self; mov Rq(to), Rq(from));
        }
    }

    /// Turns a distance from an object into a count of strides, or into something huge.
    pub fn divide_exactly(&mut self, reg: Reg, pool: PoolId) {
        let stride = self.program.stride(pool);
        if !stride.is_power_of_two() {
            asm!(self; imul Rq(reg), [at::inverse(pool)]);
        }
        asm!(self; ror Rq(reg), stride.trailing_zeros() as i8);
    }

    /// Turns the address in `reg` into its index, or jumps unless it starts an object of this
    /// generation. One comparison tests the pool, the offset and `isComp`.
    pub fn test_index(&mut self, reg: Reg, pool: PoolId, otherwise: DynamicLabel) {
        let limit = at::limit(self.generation(pool).generation);
        asm!(self; sub Rq(reg), [at::base(pool)]);
        self.divide_exactly(reg, pool);
        asm!(self; cmp Rq(reg), [limit]; jae =>otherwise);
    }

    /// Like [`Self::test_index`], but leaves the record's address.
    pub fn test_object(&mut self, reg: Reg, pool: PoolId, otherwise: DynamicLabel) {
        self.test_index(reg, pool, otherwise);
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

    /// A record's size, as a factor and a scale that an operand can have.
    fn record_factors(&mut self, pool: PoolId) -> (usize, usize) {
        let bytes = self.generation(pool).layout.record_bytes();
        let scale = 1 << bytes.trailing_zeros().min(3);
        (bytes / scale, scale)
    }

    pub fn index_to_record(&mut self, to: Reg, index: Reg, pool: PoolId) {
        let (factor, scale) = self.record_factors(pool);
        self.add_pool_base(to, index, factor, scale, pool);
    }

    /// Computes `PoolBase + from * factor * scale`.
    fn add_pool_base(&mut self, to: Reg, from: Reg, factor: usize, scale: usize, pool: PoolId) {
        if let Some(base) = self.state.holder(Holds::Base(pool)) {
            let scaled = if factor == 1 { from } else { to };
            self.multiply(scaled, from, factor);
            let sum = Record::relative(base, scaled, scale).operand(0);
            self.encode(Instruction::with2(Code::Lea_r64_m, sized(to, 8), sum));
        } else {
            let pool_base = self.pool_base(pool);
            self.free_flags();
            self.multiply(to, from, factor * scale);
            asm!(self; add Rq(to), [pool_base]);
        }
    }

    /// The register with the pool's `PoolBase`, which a loop is worth setting one aside for.
    fn base_register(&mut self, pool: PoolId) -> Option<Reg> {
        let holder = self.state.holder(Holds::Base(pool)).or_else(|| {
            let hoisted = self.node().in_loop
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

    /// Puts in `holder` what finds the record of `index`. With `PoolBase` in a register the operand
    /// does the addition: every instruction that waits for a cache miss keeps the processor from
    /// running ahead to the next.
    pub fn locate(&mut self, holder: Reg, index: Reg, pool: PoolId) -> Record {
        let Some(base) = self.base_register(pool) else {
            self.index_to_record(holder, index, pool);
            return Record::at(holder);
        };
        let (factor, scale) = self.record_factors(pool);
        self.multiply(holder, index, factor);
        Record::relative(base, holder, scale)
    }

    /// The register that has or gets the record of the object that `pointer` is known to point into.
    pub fn hold_record(&mut self, pointer: Reg) -> Reg {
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
        let relative = self.locate(holder, pointer, pool).index.is_some();
        self.state.set_record(holder, pointer, pool, 0, relative);
        holder
    }

    /// Like [`Self::hold_record`], with the record's whole address in the register.
    pub fn record_register(&mut self, pointer: Reg) -> Reg {
        let holder = self.hold_record(pointer);
        if let Holds::Record {
            pool,
            relative: relative @ true,
            ..
        } = &mut self.state.holds[usize::from(holder)]
        {
            *relative = false;
            let pool = *pool;
            let scale = self.record_factors(pool).1;
            self.add_pool_base(holder, holder, 1, scale, pool);
        }
        holder
    }

    /// The record of `pointer`, in registers other than `pointer` itself.
    pub fn held_record(&mut self, pointer: Reg) -> Record {
        let holder = self.hold_record(pointer);
        if let Holds::Record {
            pool,
            relative: true,
            ..
        } = self.state.holds[usize::from(holder)]
            && let Some(base) = self.base_register(pool)
        {
            return Record::relative(base, holder, self.record_factors(pool).1);
        }
        Record::at(self.record_register(pointer))
    }

    /// Like [`Self::held_record`], but needs no register where the index can be scaled in place.
    pub fn record(&mut self, pointer: Reg) -> Record {
        if let Some(pool) = self.state.index_in(pointer)
            && let (1, scale) = self.record_factors(pool)
            && let Some(base) = self.base_register(pool)
        {
            return Record::relative(base, pointer, scale);
        }
        self.held_record(pointer)
    }
}
