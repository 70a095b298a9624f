//! How the machine's registers differ from the original program's at a point in emitted code.

use crate::PoolId;
use crate::effects::{Reg, Regs, each};
use crate::liveness::Live;
use crate::region::Recovery;

/// Losing track of a pointer that will be followed is this much worse than converting any other.
pub const BASE_LOSS: usize = 16;

/// What a register holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Holds {
    /// The program's value, unless the register is borrowed or dead.
    #[default]
    Plain,
    /// The program's value, which is null or an object's start, as its index.
    Index(PoolId),
    /// The pool's `PoolBase`.
    Base(PoolId),
    /// The address of the record of the object that the registers `of` point `offset` bytes into.
    /// If it is `relative`, it still needs scaling and adding to `PoolBase`.
    Record {
        of: Regs,
        pool: PoolId,
        offset: i16,
        relative: bool,
    },
}

impl Holds {
    /// Whether it is `wanted`, or the same record for even more pointers.
    fn serves_as(mut self, wanted: Self) -> bool {
        if let (Self::Record { of, .. }, Self::Record { of: wanted, .. }) = (&mut self, wanted) {
            *of &= wanted;
        }
        self == wanted
    }
}

/// The default is the original program's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct State {
    pub holds: [Holds; 16],
    /// Registers whose program value is in the scratch area.
    pub borrowed: Regs,
    /// Indices that may be an outlier's code instead.
    pub outliers: Regs,
    /// Indices that are known not to be null.
    pub non_null: Regs,
    /// The program's flags are in the scratch area.
    pub flags_saved: bool,
    /// The zero flag says whether this register is null.
    pub tested: Option<Reg>,
    /// A register that will pick a field, and the program's value in it.
    pub constant: Option<(Reg, u8)>,
}

impl State {
    pub fn index_in(&self, reg: Reg) -> Option<PoolId> {
        if let Holds::Index(pool) = self.holds[usize::from(reg)] {
            Some(pool)
        } else {
            None
        }
    }

    /// The register with the record that `reg` points into, that record's pool, and the offset.
    pub fn record_of(&self, reg: Reg) -> Option<(Reg, PoolId, i32)> {
        (0..)
            .zip(self.holds)
            .find_map(|(holder, holds)| match holds {
                Holds::Record {
                    of, pool, offset, ..
                } if of & (1 << reg) != 0 => Some((holder, pool, offset.into())),
                _ => None,
            })
    }

    /// The pool that `reg` is known to point into, and the offset into the object.
    pub fn object_of(&self, reg: Reg) -> Option<(PoolId, i32)> {
        let tested = || self.record_of(reg).map(|(_, pool, offset)| (pool, offset));
        self.index_in(reg).map(|pool| (pool, 0)).or_else(tested)
    }

    pub fn holder(&self, wanted: Holds) -> Option<Reg> {
        (0..)
            .zip(self.holds)
            .find_map(|(reg, holds)| (holds == wanted).then_some(reg))
    }

    pub fn set(&mut self, reg: Reg, holds: Holds) {
        self.holds[usize::from(reg)] = holds;
        self.outliers &= !(1 << reg);
        self.non_null &= !(1 << reg);
    }

    pub fn set_index(&mut self, reg: Reg, pool: PoolId, outliers: bool) {
        self.set(reg, Holds::Index(pool));
        self.outliers |= Regs::from(outliers) << reg;
    }

    pub fn set_record(
        &mut self,
        holder: Reg,
        pointer: Reg,
        pool: PoolId,
        offset: i16,
        relative: bool,
    ) {
        self.set(
            holder,
            Holds::Record {
                of: 1 << pointer,
                pool,
                offset,
                relative,
            },
        );
    }

    pub fn may_be_outlier(&self, reg: Reg) -> bool {
        self.outliers & (1 << reg) != 0
    }

    pub fn with_indices_of(mut self, other: &Self) -> Self {
        for reg in each(!0) {
            other
                .index_in(reg)
                .inspect(|&pool| self.set_index(reg, pool, other.may_be_outlier(reg)));
        }
        self
    }

    /// Forgets the records of all pointers but `kept`.
    pub fn keep_records(&mut self, kept: Regs) {
        for holds in &mut self.holds {
            if let Holds::Record { of, .. } = holds {
                *of &= kept;
                if *of == 0 {
                    *holds = Holds::Plain;
                }
            }
        }
    }

    /// The program has given `regs` new values.
    pub fn overwrite(&mut self, regs: Regs) {
        each(regs).for_each(|reg| self.set(reg, Holds::Plain));
        self.borrowed &= !regs;
        self.keep_records(!regs);
        self.constant = self.constant.filter(|it| regs & (1 << it.0) == 0);
        self.tested = self.tested.filter(|reg| regs & (1 << reg) == 0);
    }

    /// Forgets what nothing ahead can use, so that states which differ only in that are equal.
    pub fn trim(&mut self, live: Live) {
        self.borrowed &= live.regs;
        self.flags_saved &= live.flags != 0;
        self.keep_records(live.near);
        self.constant = self
            .constant
            .filter(|it| live.subscripts & (1 << it.0) != 0);
        for reg in each(!live.regs) {
            if self.index_in(reg).is_some() {
                self.set(reg, Holds::Plain);
            }
        }
        self.tested = self
            .tested
            .filter(|&reg| live.flags != 0 && self.index_in(reg).is_some());
    }

    /// This state with only what it knows of `bases`.
    pub fn bare(mut self, bases: Regs) -> Self {
        for reg in each(!0) {
            match self.holds[usize::from(reg)] {
                Holds::Record { .. } => {}
                Holds::Index(_) if bases & (1 << reg) != 0 => {}
                _ => {
                    self.set(reg, Holds::Plain);
                    self.borrowed &= !(1 << reg);
                }
            }
        }
        self.tested = self.tested.filter(|&reg| self.index_in(reg).is_some());
        self.non_null = 0;
        self
    }

    /// The registers that hold an index, and those that have a record.
    pub fn known(&self) -> (Regs, Regs) {
        let (mut indices, mut recorded) = (0, 0);
        for (reg, holds) in self.holds.iter().enumerate() {
            match *holds {
                Holds::Index(_) => indices |= 1 << reg,
                Holds::Record { of, .. } => recorded |= of,
                _ => {}
            }
        }
        (indices, recorded)
    }

    /// What it costs to become `other`, if that can be done at all. `bases` will be followed.
    pub fn losses_to(&self, other: &Self, bases: Regs) -> Option<usize> {
        let ((indices, recorded), (wanted, wanted_records)) = (self.known(), other.known());
        let possible = (other.tested.is_none() || other.tested == self.tested)
            && wanted & (!indices | self.outliers & !other.outliers) == 0
            && wanted_records & !recorded == 0
            && (other.constant.is_none() || other.constant == self.constant)
            && other.non_null & !self.non_null == 0
            && each(wanted).all(|reg| self.index_in(reg) == other.index_in(reg));
        possible.then_some(())?;
        let mut converted = indices & !wanted;
        for (reg, holds) in (0..).zip(&other.holds) {
            if let Holds::Record { .. } = holds {
                self.record_source(reg, other)?;
                converted &= !(1 << reg);
            }
        }
        let lost = bases & (indices | recorded) & !(wanted | wanted_records);
        let lost = lost.count_ones() as usize + usize::from(self.constant != other.constant);
        Some(converted.count_ones() as usize + BASE_LOSS * lost)
    }

    /// Whether it takes a move to become `other`, besides what [`Self::losses_to`] counts.
    pub fn needs_moves_to(&self, other: &Self) -> bool {
        let is_missing = |(has, wanted): (&Holds, &Holds)| {
            matches!(wanted, Holds::Record { .. } | Holds::Base(_)) && !has.serves_as(*wanted)
        };
        (self.borrowed, self.flags_saved) != (other.borrowed, other.flags_saved)
            || self.holds.iter().zip(&other.holds).any(is_missing)
    }

    /// The register from which `holder` can get the record that `goal` has in it.
    pub fn record_source(&self, holder: Reg, goal: &Self) -> Option<Reg> {
        let wanted = goal.holds[usize::from(holder)];
        let source = (0..).zip(self.holds).find(|it| it.1.serves_as(wanted))?.0;
        // A move must not overwrite another record, or have its own overwritten.
        let is_record = |holds: Holds| matches!(holds, Holds::Record { .. });
        let movable = source == holder
            || !is_record(self.holds[usize::from(holder)])
                && !is_record(goal.holds[usize::from(source)]);
        movable.then_some(source)
    }

    pub fn recovery(&self) -> Recovery {
        let indices =
            std::array::from_fn(|reg| self.index_in(reg as Reg).unwrap_or(Recovery::NO_INDEX));
        Recovery {
            borrowed: self.borrowed,
            flags_saved: self.flags_saved,
            indices,
        }
    }
}
