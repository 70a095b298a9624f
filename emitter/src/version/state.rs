//! How the machine's registers differ from the original program's at a point in emitted code.

use lifter::x86::{Reg, Regs, each, has};

use crate::descriptors::PoolId;
use crate::graph::Live;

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
    Record(Held),
}

/// The address of the record of the object that the registers `of` point `offset` bytes into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Held {
    pub of: Regs,
    pub pool: PoolId,
    pub offset: i16,
    /// It still needs scaling and adding to `PoolBase`.
    pub relative: bool,
    /// It is a cell's, and known not to be the null index's. So the records beside it are its neighbours'.
    pub steps: bool,
}

impl Held {
    pub fn new(of: Reg, pool: PoolId, offset: i16, relative: bool) -> Self {
        Self {
            of: 1 << of,
            pool,
            offset,
            relative,
            steps: false,
        }
    }

    /// How many cells of this `stride` further on is what lies `distance` beyond its pointers, and the offset into that.
    /// The gap after a generation's records is far wider than the longest step.
    pub fn cell_at(self, distance: i64, stride: usize) -> Option<(i64, usize)> {
        const LONGEST_STEP: u64 = 32 << 10;
        let (offset, stride) = (i64::from(self.offset) + distance, stride as i64);
        (self.steps && distance.unsigned_abs() <= LONGEST_STEP).then(|| {
            (
                offset.div_euclid(stride),
                offset.rem_euclid(stride) as usize,
            )
        })
    }
}

impl Holds {
    /// Whether it is `wanted`, or the same record for even more pointers.
    fn serves_as(mut self, wanted: Self) -> bool {
        if let (Self::Record(held), Self::Record(wanted)) = (&mut self, wanted) {
            held.of &= wanted.of;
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
        match self.holds[usize::from(reg)] {
            Holds::Index(pool) => Some(pool),
            _ => None,
        }
    }

    pub fn held_in(&self, holder: Reg) -> Option<Held> {
        match self.holds[usize::from(holder)] {
            Holds::Record(held) => Some(held),
            _ => None,
        }
    }

    /// The register with the record that `reg` points into, and what it holds.
    pub fn record_of(&self, reg: Reg) -> Option<(Reg, Held)> {
        (0..16).find_map(|it| Some((it, self.held_in(it).filter(|held| has(held.of, reg))?)))
    }

    /// The pool that `reg` is known to point into, and the offset into the object.
    pub fn object_of(&self, reg: Reg) -> Option<(PoolId, i32)> {
        let tested = || {
            self.record_of(reg)
                .map(|(_, it)| (it.pool, it.offset.into()))
        };
        self.index_in(reg).map(|pool| (pool, 0)).or_else(tested)
    }

    pub fn knows_any(&self, pointers: Regs) -> bool {
        each(pointers).any(|reg| self.object_of(reg).is_some())
    }

    pub fn is_plain(&self, reg: Reg) -> bool {
        self.holds[usize::from(reg)] == Holds::Plain
    }

    pub fn holder(&self, wanted: Holds) -> Option<Reg> {
        (0..16).find(|&reg| self.holds[usize::from(reg)] == wanted)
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

    pub fn may_be_outlier(&self, reg: Reg) -> bool {
        has(self.outliers, reg)
    }

    /// The original program's state, but for the indices in `regs`.
    pub fn only_indices(&self, regs: Regs) -> Self {
        let mut state = Self::default();
        for reg in each(regs) {
            (self.index_in(reg)).inspect(|&it| state.set_index(reg, it, self.may_be_outlier(reg)));
        }
        state
    }

    /// Forgets the records of all pointers but `kept`.
    pub fn keep_records(&mut self, kept: Regs) {
        for holds in &mut self.holds {
            if let Holds::Record(Held { of, .. }) = holds {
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
        self.constant = self.constant.filter(|it| !has(regs, it.0));
        self.tested = self.tested.filter(|&reg| !has(regs, reg));
    }

    /// Forgets what nothing ahead can use, so that states which differ only in that are equal.
    pub fn trim(&mut self, live: Live) {
        self.borrowed &= live.regs;
        self.flags_saved &= live.flags != 0;
        self.keep_records(live.near);
        self.constant = self.constant.filter(|it| has(live.subscripts, it.0));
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
                Holds::Record(_) => {}
                Holds::Index(_) if has(bases, reg) => {}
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
                Holds::Record(Held { of, .. }) => recorded |= of,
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
        if !possible {
            return None;
        }
        let mut converted = indices & !wanted;
        for (reg, holds) in (0..).zip(&other.holds) {
            if let Holds::Record(_) = holds {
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
            matches!(wanted, Holds::Record(_) | Holds::Base(_)) && !has.serves_as(*wanted)
        };
        (self.borrowed, self.flags_saved) != (other.borrowed, other.flags_saved)
            || self.holds.iter().zip(&other.holds).any(is_missing)
    }

    /// The register from which `holder` can get the record that `goal` has in it.
    pub fn record_source(&self, holder: Reg, goal: &Self) -> Option<Reg> {
        let wanted = goal.holds[usize::from(holder)];
        let source = (0..).zip(self.holds).find(|it| it.1.serves_as(wanted))?.0;
        // A move must not overwrite another record, or have its own overwritten.
        let movable =
            source == holder || self.held_in(holder).is_none() && goal.held_in(source).is_none();
        movable.then_some(source)
    }
}
