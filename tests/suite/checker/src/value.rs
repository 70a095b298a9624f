//! What a machine register may hold, in terms of the original program's values.

use crate::decode::Reg;
use emitter::PoolId;

/// The memory operand's contents before the current instruction, or after it. An indirect call or
/// jump has its destination as the old ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Old,
    New,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Byte {
    #[default]
    Unknown,
    Number(u8),
    /// The byte at this distance from the operand's start.
    Of(Side, i8),
    /// Eight copies of that byte's top bit.
    Sign(Side, i8),
}

pub type Bytes = [Byte; 8];

pub const ZERO: Byte = Byte::Number(0);

impl Byte {
    pub fn sign(self) -> Self {
        match self {
            Self::Number(byte) => Self::Number((byte as i8 >> 7) as u8),
            Self::Of(side, at) => Self::Sign(side, at),
            Self::Sign(..) | Self::Unknown => self,
        }
    }

    pub fn join(self, other: Self) -> Self {
        if self == other { self } else { Self::Unknown }
    }
}

pub fn bytes_of(number: u64) -> Bytes {
    number.to_le_bytes().map(Byte::Number)
}

pub fn number_in(bytes: &[Byte]) -> Option<u64> {
    bytes.iter().rev().try_fold(0, |high, byte| match byte {
        Byte::Number(byte) => Some(high << 8 | u64::from(*byte)),
        _ => None,
    })
}

/// The first `size` of `bytes`, extended with zeros or with their sign.
pub fn extend(bytes: &[Byte], size: usize, signed: bool) -> Bytes {
    let fill = if signed { bytes[size - 1].sign() } else { ZERO };
    std::array::from_fn(|at| if at < size { bytes[at] } else { fill })
}

/// Beside the sixteen registers, a name for the address of the current instruction's operand.
pub const OPERAND: usize = 16;

/// Which of the program's values something stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Names {
    known: u32,
    /// For each name that is known, what its value exceeds this one by.
    offsets: [i32; OPERAND + 1],
    /// It is the eight bytes at this distance from the operand's start.
    pub word: Option<(Side, i8)>,
    /// It is the start of whichever object the operand is in.
    pub holds_operand: bool,
}

impl Names {
    pub fn of(name: usize) -> Self {
        let mut names = Self::default();
        names.set(name, Some(0));
        names
    }

    pub fn of_word(side: Side, at: i8) -> Self {
        Self {
            word: Some((side, at)),
            ..Self::default()
        }
    }

    pub fn offset(&self, name: usize) -> Option<i64> {
        (self.known >> name & 1 != 0).then(|| self.offsets[name].into())
    }

    pub fn is(&self, name: usize) -> bool {
        self.offset(name) == Some(0)
    }

    pub fn set(&mut self, name: usize, offset: Option<i64>) {
        let offset = offset.and_then(|it| i32::try_from(it).ok());
        self.known = self.known & !(1 << name) | u32::from(offset.is_some()) << name;
        self.offsets[name] = offset.unwrap_or(0);
    }

    /// The names of this value plus `addend`.
    pub fn plus(&self, addend: i64) -> Self {
        let mut sum = Self::default();
        for name in 0..=OPERAND {
            sum.set(
                name,
                self.offset(name).and_then(|it| it.checked_sub(addend)),
            );
        }
        if addend == 0 { *self } else { sum }
    }

    /// Goes on to the next instruction, after one that has changed the registers in `written`.
    pub fn forget(&mut self, written: u16) {
        let mut lost = self.known & (u32::from(written) | 1 << OPERAND);
        while lost != 0 {
            self.set(lost.trailing_zeros() as usize, None);
            lost &= lost - 1;
        }
        (self.word, self.holds_operand) = (None, false);
    }

    fn join(mut self, other: &Self) -> Self {
        for name in 0..=OPERAND {
            self.set(
                name,
                self.offset(name)
                    .filter(|&it| other.offset(name) == Some(it)),
            );
        }
        self.word = self.word.filter(|_| self.word == other.word);
        self.holds_operand &= other.holds_operand;
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Index {
    pub pool: PoolId,
    /// It fits a field of this size.
    pub bytes: u8,
    /// It may be an outlier's code instead.
    pub outliers: bool,
    /// Whether it is null, if that is known.
    pub null: Option<bool>,
}

impl Index {
    pub fn of_object(pool: PoolId, bytes: u8) -> Self {
        Self {
            pool,
            bytes,
            outliers: false,
            null: Some(false),
        }
    }

    /// Forgets that it is null, so that it is not taken for a plain value as well.
    pub fn without_null(self) -> Self {
        Self {
            null: self.null.filter(|null| !null),
            ..self
        }
    }

    pub fn join(self, other: Self) -> Option<Self> {
        (self.pool == other.pool).then(|| Self {
            pool: self.pool,
            bytes: self.bytes.max(other.bytes),
            outliers: self.outliers || other.outliers,
            null: self.null.filter(|_| self.null == other.null),
        })
    }
}

/// A byte of a register that has parts of an index of 3 bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lane {
    Code(u8),
    Zero,
    Other,
}

/// How far an address has got on its way to being an index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// From the pool's start.
    Distance,
    /// Multiplied by the stride's inverse.
    Multiplied,
    /// Without its low three or four bits, and then multiplied by the stride's reciprocal.
    Shortened,
    Rounding,
    /// Of strides. It is huge if the address is not an object's.
    Count,
    /// A count that has been seen to be within the pool.
    Bounded,
}

/// How a register relates to the value that it stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Form {
    #[default]
    Unknown,
    /// The value itself.
    Plain,
    /// Zero, which is null in every encoding.
    Null,
    /// It needs no names.
    Bytes(Bytes),

    Index(Index),
    /// Some bytes of an index, in the low half.
    Lanes(PoolId, [Lane; 4]),
    /// A clone's result, which is that index if the scratch area says so, and plain otherwise.
    Returned(Index),
    /// An index that is no outlier, times a factor.
    Scaled(Index, i64),
    /// The value, except that null has become the pool's base.
    PlainOrBase(PoolId),
    /// It counts from object 1 if it is `from_first`, and its index would fit in `bytes`.
    Dividing {
        pool: PoolId,
        from_first: bool,
        stage: Stage,
        bytes: u8,
    },
    /// The distance from the pool's base to the operand's object, and the operand's offset in that.
    Rounded(PoolId),
    Remainder(PoolId),
    /// What a table has for that offset.
    Entry,
    /// The number of the slot that the operand is in, from address 0 and from the arena's start.
    Slot,
    SlotInArena,
    /// A subscript, rotated right by this much.
    Element(i64),
    /// Three times that.
    Tripled(i64),
    PoolBase(PoolId),
    Record {
        pool: PoolId,
        plus_entry: bool,
    },

    /// A distance from the start of some window, which may have been seen to be within it.
    InWindow {
        bounded: bool,
    },
    Window,
    WindowNumber,
    /// A window code with its top bit set, which may have been so already.
    Marked,
    Outlier,
    /// Some place in a palette, and the place that has the value in this one.
    Place,
    Palette(u8),
    /// A hop's code, which is not the mark of an exception; and the index that it leads to, if it is not null.
    Hop(PoolId),
    IndexUnlessNull(PoolId),
    /// An index less that of the operand's object, plus `addend`. It may have been seen to be below a `bound`.
    Apart {
        pool: PoolId,
        addend: i64,
        bound: Option<i64>,
    },

    /// These of the program's flags, as `lahf` and `seto al` leave them.
    Flags(u8),
    /// The runtime's answer to a request for a system call.
    Answer,
    /// The thread's cursors, and one of a pool's groups.
    Cursors,
    Group,
    /// An indirect jump's destination less its first case, and what a table makes of that.
    Case,
    Row,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Value {
    pub form: Form,
    pub names: Names,
}

impl From<Form> for Value {
    fn from(form: Form) -> Self {
        Self::new(form, Names::default())
    }
}

impl From<Bytes> for Value {
    fn from(bytes: Bytes) -> Self {
        match bytes[0] {
            Byte::Of(side, first)
                if (0..)
                    .zip(bytes)
                    .all(|(at, it)| it == Byte::Of(side, first + at)) =>
            {
                Self::new(Form::Plain, Names::of_word(side, first))
            }
            _ => Form::Bytes(bytes).into(),
        }
    }
}

impl Value {
    pub fn new(form: Form, names: Names) -> Self {
        Self { form, names }
    }

    /// The program's own value of `reg`.
    pub fn of(reg: Reg) -> Self {
        Self::new(Form::Plain, Names::of(reg))
    }

    pub fn with(self, form: Form) -> Self {
        Self { form, ..self }
    }

    pub fn is_plain(&self) -> bool {
        match self.form {
            Form::Index(index) => index.null == Some(true),
            form => matches!(form, Form::Plain | Form::Null),
        }
    }

    pub fn is(&self, name: usize) -> bool {
        self.is_plain() && self.names.is(name)
    }

    pub fn index(&self) -> Option<Index> {
        match self.form {
            Form::Index(index) => Some(index),
            _ => None,
        }
    }

    pub fn number(&self) -> Option<u64> {
        match self.form {
            Form::Bytes(bytes) => number_in(&bytes),
            _ => None,
        }
    }

    /// It as an index that is no outlier, and the factor that it has been multiplied by.
    pub fn scaled(&self) -> Option<(Index, i64)> {
        match self.form {
            Form::Index(index) if !index.outliers => Some((index, 1)),
            Form::Scaled(index, factor) => Some((index, factor)),
            _ => None,
        }
    }

    pub fn is_at(&self, wanted_pool: PoolId, wanted: Stage) -> bool {
        matches!(self.form, Form::Dividing { pool, stage, .. } if (pool, stage) == (wanted_pool, wanted))
    }

    /// The same division, at another stage.
    pub fn at(mut self, next: Stage) -> Self {
        if let Form::Dividing { stage, .. } = &mut self.form {
            *stage = next;
        }
        self
    }

    pub fn times(self, factor: i64) -> Self {
        let product = self
            .scaled()
            .and_then(|it| Some((it.0, it.1.checked_mul(factor)?)));
        product.map_or_else(Self::default, |it| self.with(Form::Scaled(it.0, it.1)))
    }

    pub fn join(&self, other: &Self) -> Self {
        if self == other {
            return *self;
        }
        let form = match (self.form, other.form) {
            (first, second) if first == second => first,
            (Form::Index(a), Form::Index(b)) => a.join(b).map_or(Form::Unknown, Form::Index),
            (Form::Returned(a), Form::Returned(b)) => {
                a.join(b).map_or(Form::Unknown, Form::Returned)
            }
            _ if self.is_plain() && other.is_plain() => Form::Plain,
            (Form::Plain, returned @ Form::Returned(_))
            | (returned @ Form::Returned(_), Form::Plain) => returned,
            (Form::Index(index), code @ (Form::Null | Form::Outlier))
            | (code @ (Form::Null | Form::Outlier), Form::Index(index)) => Form::Index(Index {
                outliers: index.outliers || code == Form::Outlier,
                null: None,
                ..index
            }),
            (hop @ Form::Hop(_), Form::Null) | (Form::Null, hop @ Form::Hop(_)) => hop,
            (Form::Scaled(a, factor), Form::Scaled(b, other)) if factor == other => a
                .join(b)
                .map_or(Form::Unknown, |it| Form::Scaled(it, factor)),
            _ => Form::Unknown,
        };
        match form {
            Form::Unknown => Self::default(),
            _ => Self::new(form, self.names.join(&other.names)),
        }
    }
}
