//! From an index to its record, and the registers that keep records and `PoolBase`.

use iced_x86::{MemoryOperand, Mnemonic, Register};
use lifter::x86::{RSP, Reg, Regs, each, sized};

use super::Machine;
use crate::descriptors::{PoolId, at, inverse};
use crate::options::Pass;
use crate::output::asm;
use crate::version::{Held, Holds};

/// An address in a record, as an operand.
#[derive(Clone, Copy)]
pub struct Record {
    base: Reg,
    index: Option<(Reg, u32)>,
    /// The index picks a field, and not the record.
    picks_field: bool,
    displacement: i64,
}

impl Record {
    pub fn at(base: Reg) -> Self {
        Self {
            base,
            index: None,
            picks_field: false,
            displacement: 0,
        }
    }

    pub fn indexed(self, index: Reg, scale: usize) -> Self {
        let index = Some((index, scale as u32));
        Self { index, ..self }
    }

    /// The field that `index` picks, in a record whose start is in one register.
    pub fn picking(self, index: Reg, scale: usize) -> Self {
        Self {
            picks_field: true,
            ..self.indexed(index, scale)
        }
    }

    /// The register that is added to `PoolBase`, if there is one.
    fn relative(self) -> Option<Reg> {
        self.index.filter(|_| !self.picks_field).map(|it| it.0)
    }

    pub fn is_indexed(self) -> bool {
        self.index.is_some()
    }

    pub fn plus(mut self, bytes: i64) -> Self {
        self.displacement += bytes;
        self
    }

    /// Which of a record's bytes the `len` from here may be.
    pub fn bytes(self, len: usize) -> std::ops::Range<i64> {
        match self.picks_field {
            true => self.displacement..i64::MAX,
            false => self.displacement..self.displacement + len as i64,
        }
    }

    pub fn operand(self, offset: usize) -> MemoryOperand {
        let (none, at) = (Register::None, self.displacement + offset as i64);
        let (index, scale) = (self.index).map_or((none, 1), |(reg, scale)| (sized(reg, 8), scale));
        let size = u32::from(at != 0);
        MemoryOperand::new(sized(self.base, 8), index, scale, at, size, false, none)
    }
}

impl Machine<'_> {
    fn pool_base(&self, pool: PoolId) -> i32 {
        at::pool_base(self.inputs.generation(pool).generation)
    }

    pub(super) fn load_pool_base(&mut self, reg: Reg, pool: PoolId) {
        let pool_base = self.pool_base(pool);
        asm!(self.out; mov Rq(reg), [pool_base]);
    }

    /// A record's size, as a factor and a scale that an operand can have.
    fn record_factors(&self, pool: PoolId) -> (usize, usize) {
        let bytes = self.inputs.layout(pool).record_bytes();
        let scale = 1 << bytes.trailing_zeros().min(3);
        (bytes / scale, scale)
    }

    /// What a register that has this record gains on the way to the next one.
    pub fn record_step(&self, held: Held) -> i64 {
        let (factor, scale) = self.record_factors(held.pool);
        (if held.relative {
            factor
        } else {
            factor * scale
        }) as i64
    }

    pub fn index_to_record(&mut self, to: Reg, index: Reg, pool: PoolId) {
        let (factor, scale) = self.record_factors(pool);
        self.add_pool_base(to, index, factor, scale, pool);
    }

    /// The register that has the index of the operand's object, whose `record` has been found.
    fn own_index(&self, record: Record, pool: PoolId) -> Option<Reg> {
        let base = (self.node.base()).filter(|&it| self.state.index_in(it) == Some(pool));
        base.or(record
            .relative()
            .filter(|_| self.record_factors(pool).0 == 1))
    }

    /// A register for [`Self::record_to_index`].
    pub fn index_holder(&mut self, record: Record, pool: PoolId) -> Reg {
        (self.own_index(record, pool)).unwrap_or_else(|| self.temporary())
    }

    /// Makes sure that `holder` has the index of the operand's object, which is no cell. The flags must be free.
    pub fn record_to_index(&mut self, holder: Reg, record: Record, pool: PoolId) {
        if self.own_index(record, pool).is_some() {
            return;
        }
        let (factor, scale) = self.record_factors(pool);
        let multiple = factor
            * if record.relative().is_some() {
                1
            } else {
                scale
            };
        asm!(self.out; mov Rq(holder), Rq(record.relative().unwrap_or(record.base)));
        if record.relative().is_none() {
            let pool_base = self.pool_base(pool);
            asm!(self.out; sub Rq(holder), [pool_base]);
        }
        if multiple.is_multiple_of(2) {
            asm!(self.out; shr Rq(holder), multiple.trailing_zeros() as i8);
        }
        if !multiple.is_power_of_two() {
            asm!(self.out; imul Rd(holder), Rd(holder), inverse(multiple as u64) as i32);
        }
    }

    /// Computes `PoolBase + from * factor * scale`.
    fn add_pool_base(&mut self, to: Reg, from: Reg, factor: usize, scale: usize, pool: PoolId) {
        if let Some(base) = self.state.holder(Holds::Base(pool)) {
            let scaled = if factor == 1 { from } else { to };
            self.multiply(scaled, from, factor);
            let sum = Record::at(base).indexed(scaled, scale);
            self.out.load_address(to, sum.operand(0));
        } else {
            let pool_base = self.pool_base(pool);
            self.free_flags();
            self.multiply(to, from, factor * scale);
            asm!(self.out; add Rq(to), [pool_base]);
        }
    }

    /// The register with the pool's `PoolBase`, if it has one or the current loop can spare one.
    fn base_register(&mut self, pool: PoolId) -> Option<Reg> {
        let holder = self.state.holder(Holds::Base(pool)).or_else(|| {
            let mut unused = each(!(self.node.loop_uses() | self.pinned | 1 << RSP));
            let hoisted = self.node.in_loop
                && self.has(Pass::HoistBase)
                && unused.any(|reg| self.state.is_plain(reg));
            let reg = hoisted.then(|| self.lasting_register())?;
            self.load_pool_base(reg, pool);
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
        Record::at(base).indexed(holder, scale)
    }

    /// The registers whose present value is the base of an access between here and the next call.
    pub fn later_bases(&self) -> Regs {
        self.after().near & !self.node.effects.writes
    }

    /// Whether `holder` has a record that a later access needs.
    pub fn is_needed(&self, holder: Reg) -> bool {
        (self.state.held_in(holder)).is_some_and(|held| held.of & self.later_bases() != 0)
    }

    /// A register for the record that `pointer` points into. If a load is the last access to it,
    /// the load's own destination will do.
    pub fn record_holder(&mut self, pointer: Regs) -> Reg {
        let (instruction, effects) = (&self.node.instruction, &self.node.effects);
        let is_last_load = instruction.mnemonic() == Mnemonic::Mov
            && instruction.op0_register().is_gpr()
            && effects.operand.is_some_and(|operand| operand.reads)
            && self.later_bases() & pointer == 0;
        match each(effects.writes & !self.node.before.regs).next() {
            Some(holder) if is_last_load => {
                self.state.set(holder, Holds::Plain);
                holder
            }
            _ => self.lasting_register(),
        }
    }

    /// Moves records that are still needed out of the registers that the current instruction uses.
    pub fn rescue_records(&mut self) {
        for reg in each(self.node.effects.uses()) {
            if self.is_needed(reg) {
                let holds = self.state.holds[usize::from(reg)];
                let holder = self.lasting_register();
                asm!(self.out; mov Rq(holder), Rq(reg));
                self.state.set(holder, holds);
                self.state.set(reg, Holds::Plain);
            }
        }
    }

    /// The register that has or gets the record of the object that `pointer` is known to point
    /// into, with the record's pool if it is still relative to that one's `PoolBase`.
    pub fn hold_record(&mut self, pointer: Reg) -> (Reg, Option<PoolId>) {
        if let Some((holder, held)) = self.state.record_of(pointer) {
            self.pinned |= 1 << holder;
            return (holder, held.relative.then_some(held.pool));
        }
        let pool = self.state.index_in(pointer);
        let pool = pool.expect("a known pointer is an index or has a record");
        self.base_register(pool);
        let holder = self.record_holder(1 << pointer);
        let relative = self.locate(holder, pointer, pool).is_indexed();
        self.state
            .set(holder, Holds::Record(Held::new(pointer, pool, 0, relative)));
        (holder, relative.then_some(pool))
    }

    /// Like [`Self::hold_record`], with the record's whole address in the register.
    pub fn record_register(&mut self, pointer: Reg) -> Reg {
        let (holder, _) = self.hold_record(pointer);
        if let Holds::Record(held) = &mut self.state.holds[usize::from(holder)]
            && std::mem::take(&mut held.relative)
        {
            let pool = held.pool;
            self.add_pool_base(holder, holder, 1, self.record_factors(pool).1, pool);
        }
        holder
    }

    /// The record of `pointer`, in registers other than `pointer` itself.
    pub fn held_record(&mut self, pointer: Reg) -> Record {
        if let (holder, Some(pool)) = self.hold_record(pointer)
            && let Some(base) = self.base_register(pool)
        {
            return Record::at(base).indexed(holder, self.record_factors(pool).1);
        }
        Record::at(self.record_register(pointer))
    }

    /// Like [`Self::held_record`], but needs no register where the index can be scaled in place.
    pub fn record(&mut self, pointer: Reg) -> Record {
        if let Some(pool) = self.state.index_in(pointer)
            && let (1, scale) = self.record_factors(pool)
            && let Some(base) = self.base_register(pool)
        {
            return Record::at(base).indexed(pointer, scale);
        }
        self.held_record(pointer)
    }
}
