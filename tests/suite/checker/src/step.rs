//! How far emitted code has got with one original instruction. It is forgotten at each boundary.

use crate::decode::{Reg, Regs};
use crate::value::{Byte, Bytes, Form, Value};
use emitter::PoolId;
use std::rc::Rc;

/// What emitted code's own last comparison has put in the flags.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Test {
    #[default]
    None,
    /// Whether these are equal. One may be a register that is being tested for zero.
    Equal(Bytes, Bytes, Option<Reg>),
    /// Whether a register is below a number, its generation's limit or its pool's reach.
    Below(Reg, i64),
    BelowLimit(Reg, PoolId),
    BelowReach(Reg, PoolId),
    IsBase(Reg, PoolId),
    IsOutlier(Reg),
    /// Whether the place in the first register has the second's value, in this palette.
    IsInPalette(Reg, Reg, u8),
    WasMarked(Reg),
    /// Whether the hop at this distance from the operand's start has an exception. If not, it is below when it is null.
    IsMark(i8),
    IsNullHop(i8),
    /// Whether that hop leads so far in this pool; and that it does.
    MayLead(i8, PoolId, i64),
    Leads(i8, PoolId, i64),
    /// Whether a clone has returned a plain value.
    IsResultPlain,
    /// Whether a GOT entry still leads to the runtime's allocator.
    IsAllocator,
    IsDestination(u64),
}

impl Test {
    pub fn depends_on(self, reg: Reg) -> bool {
        match self {
            Self::Equal(_, _, Some(it))
            | Self::Below(it, _)
            | Self::BelowLimit(it, _)
            | Self::BelowReach(it, _)
            | Self::IsBase(it, _)
            | Self::IsOutlier(it)
            | Self::WasMarked(it) => it == reg,
            Self::IsInPalette(place, value, _) => place == reg || value == reg,
            _ => false,
        }
    }
}

/// The values that the operand's index register has been seen to be among.
#[derive(Clone, Copy, PartialEq)]
pub struct Subscripts {
    pub first: i64,
    pub shift: i64,
    pub count: i64,
}

/// A table with an entry for each offset in an object, and the bounds of the entry that was loaded.
#[derive(Clone, Copy, PartialEq)]
pub struct Lookup {
    pub table: u64,
    pub pool: PoolId,
    pub least: i64,
    pub end: i64,
}

/// What is known of a jump table: its first case, its length, its entries and its row of jumps.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Switch {
    pub first: Option<u64>,
    pub len: Option<u64>,
    pub table: Option<u64>,
    pub row: Option<u64>,
}

#[derive(Clone, PartialEq)]
pub struct Step {
    /// The instruction is over, and the next has not reached its boundary.
    pub is_over: bool,
    pub test: Test,
    pub parked: Value,

    /// The pool whose record has been touched, and the offsets that the operand may have.
    pub object: Option<(PoolId, Rc<[i64]>)>,
    pub subscripts: Option<Subscripts>,
    pub lookup: Option<Lookup>,
    pub buffer: [Byte; 64],
    /// By the buffer's word, a code that has taken its pointer's place, and where that starts.
    pub codes: [Option<(usize, Form)>; 8],
    /// A vector register that is being put together.
    pub vector: Option<(u16, [Bytes; 2])>,

    /// The new contents have been worked out, in a register or in the buffer.
    pub has_result: bool,
    /// What checks have shown each new byte to equal.
    pub checked: [Byte; 64],
    /// Something has been stored on some path; and the new bytes that have been, on all.
    pub has_stored: bool,
    pub stored: u64,
    pub misfit: Value,

    /// The scratch area has the operand's address, and the runtime has filled the buffer from there.
    pub is_slow: bool,
    pub is_fetched: bool,
    /// The buffer has this many bytes that the runtime has yet to store.
    pub owed: Option<usize>,
    /// The words at the top of the stack: a request, or a return address.
    pub frame: [Option<u32>; 3],
    pub has_pushed: bool,

    /// The operand's address has been seen to be in some pool's slot.
    pub is_in_arena: bool,
    /// The words that have been pushed for a routine, from the red zone down.
    pub pushed: [Value; 2],
    /// A routine has stored the whole operand.
    pub is_committed: bool,

    pub destination: Option<u64>,
    pub switch: Switch,
    pub is_allocator: bool,
    /// What a call that was done in line has left without a value, the flags aside.
    pub undefined: Regs,
    /// That was a tail call.
    pub must_return: bool,
}

impl Default for Step {
    fn default() -> Self {
        Self {
            is_over: false,
            test: Test::None,
            parked: Value::default(),
            object: None,
            subscripts: None,
            lookup: None,
            buffer: [Byte::Unknown; 64],
            codes: [None; 8],
            vector: None,
            has_result: false,
            checked: [Byte::Unknown; 64],
            has_stored: false,
            stored: 0,
            misfit: Value::default(),
            is_slow: false,
            is_fetched: false,
            owed: None,
            frame: [None; 3],
            has_pushed: false,
            is_in_arena: false,
            pushed: [Value::default(); 2],
            is_committed: false,
            destination: None,
            switch: Switch::default(),
            is_allocator: false,
            undefined: 0,
            must_return: false,
        }
    }
}

/// `first`, if both are the same.
pub fn agreed<T: PartialEq + Default + Clone>(first: &T, second: &T) -> T {
    if first == second {
        first.clone()
    } else {
        T::default()
    }
}

impl Step {
    pub fn join(&self, other: &Self) -> Self {
        Self {
            is_over: self.is_over || other.is_over,
            test: agreed(&self.test, &other.test),
            parked: self.parked.join(&other.parked),
            object: agreed(&self.object, &other.object),
            subscripts: agreed(&self.subscripts, &other.subscripts),
            lookup: agreed(&self.lookup, &other.lookup),
            buffer: std::array::from_fn(|at| self.buffer[at].join(other.buffer[at])),
            codes: std::array::from_fn(|word| {
                let (ours, theirs) = self.codes[word].zip(other.codes[word])?;
                let form = Value::from(ours.1).join(&theirs.1.into()).form;
                (ours.0 == theirs.0).then_some((ours.0, form))
            }),
            vector: agreed(&self.vector, &other.vector),
            has_result: self.has_result && other.has_result,
            checked: std::array::from_fn(|at| self.checked[at].join(other.checked[at])),
            has_stored: self.has_stored || other.has_stored,
            stored: self.stored & other.stored,
            misfit: self.misfit.join(&other.misfit),
            is_slow: self.is_slow && other.is_slow,
            is_fetched: self.is_fetched && other.is_fetched,
            owed: self.owed.or(other.owed),
            frame: agreed(&self.frame, &other.frame),
            has_pushed: self.has_pushed || other.has_pushed,
            is_in_arena: self.is_in_arena && other.is_in_arena,
            pushed: std::array::from_fn(|at| self.pushed[at].join(&other.pushed[at])),
            is_committed: self.is_committed && other.is_committed,
            destination: agreed(&self.destination, &other.destination),
            switch: agreed(&self.switch, &other.switch),
            is_allocator: self.is_allocator && other.is_allocator,
            undefined: self.undefined & other.undefined,
            must_return: self.must_return || other.must_return,
        }
    }
}
