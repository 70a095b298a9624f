//! What each SSA value is as an address: a base, a constant offset and a stride.
//!
//! A binary has no types, so this is where pointers are told from integers. Whatever is scaled,
//! narrow or computed by an opaque instruction is an integer. A load, an argument or a result may
//! be a pointer, and is the base of the values derived from it.

use iced_x86::ConditionCode;
use lifter::Image;
use lifter::cfg::Callee;
use lifter::model::pointers;
use lifter::ssa::{ARGUMENTS, Class, Function, Op, Value, Variable};
use serde::{Deserialize, Serialize};

use super::gcd;
use super::uses::Uses;

/// How many values are visited to find a loop's step.
const STEP_BUDGET: u32 = 48;
/// How many multiplications in a row are taken for one.
const MAX_FACTORS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    /// An integer.
    None,
    Value(Value),
    Frame,
    /// The file's own memory. The offset is the address.
    Data,
    /// Another module's memory.
    Import(Value),
}

/// `base + offset + n * stride`, for any `n` from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Term<B = Base> {
    pub base: B,
    pub offset: i64,
    pub stride: u32,
}

impl<B> Term<B> {
    pub const fn at(base: B, offset: i64) -> Self {
        Term {
            base,
            offset,
            stride: 0,
        }
    }

    pub fn shifted(mut self, by: i64) -> Self {
        self.offset = self.offset.wrapping_add(by);
        self
    }

    pub fn strided(mut self, stride: u32) -> Self {
        self.stride = gcd(self.stride.into(), stride.into()) as u32;
        self
    }
}

impl Term {
    pub const INTEGER: Term = Term::number(0, 1);

    const fn number(offset: i64, stride: u32) -> Term {
        Term {
            base: Base::None,
            offset,
            stride,
        }
    }

    pub fn is_zero(self) -> bool {
        self == Term::number(0, 0)
    }

    /// The term with its base read as an unknown integer.
    pub fn as_integer(self) -> Term {
        match self.base {
            Base::None => self,
            Base::Value(_) => Term::number(self.offset, 1),
            _ => Term::INTEGER,
        }
    }

    pub fn plus(self, integer: Term) -> Term {
        self.shifted(integer.offset).strided(integer.stride)
    }

    fn times(self, by: i64) -> Term {
        let Term { offset, stride, .. } = self.as_integer();
        match u32::try_from(by.unsigned_abs()).map(|by| by.checked_mul(stride)) {
            Ok(Some(stride)) => Term::number(offset.wrapping_mul(by), stride),
            _ => Term::INTEGER,
        }
    }
}

/// The value as a constant multiple of another.
pub fn multiple(function: &Function, value: Value) -> (Value, i64) {
    let step = |&(value, factor): &(Value, i64)| {
        let operands = function.operands_of(value);
        let by = match (function[value].op, function.constant(*operands.last()?)?) {
            (Op::Mul, by) => by,
            (Op::Shl, bits @ 0..32) => 1 << bits,
            _ => return None,
        };
        Some((operands[0], factor.checked_mul(by)?))
    };
    let steps = std::iter::successors(Some((value, 1)), step);
    steps.take(MAX_FACTORS + 1).last().unwrap_or((value, 1))
}

pub struct Terms<'f, 'a> {
    function: &'f Function<'a>,
    image: &'f Image<'a>,
    terms: Vec<Term>,
    /// Whether each value is used as an address, an integer or a float, by itself or with a constant added.
    usage: Vec<Uses>,
    may_point: Vec<bool>,
}

impl<'f, 'a> Terms<'f, 'a> {
    pub fn new(function: &'f Function<'a>, image: &'f Image<'a>) -> Self {
        let count = function.insts.len();
        let mut terms = Terms {
            function,
            image,
            terms: Vec::with_capacity(count),
            usage: vec![Uses::NONE; count],
            may_point: vec![false; count],
        };
        terms.find_usage();
        terms.find_possible_pointers();
        for value in function.values() {
            let term = terms.evaluate(value);
            terms.terms.push(term);
        }
        terms
    }

    pub fn of(&self, value: Value) -> Term {
        self.terms[value.index()]
    }

    pub fn usage(&self, value: Value) -> Uses {
        self.usage[value.index()]
    }

    fn find_usage(&mut self) {
        use ConditionCode::{g, ge, l, le, ns, s};
        let function = self.function;
        // Backwards, so that a value's uses are known before it passes them to its operands.
        // The second pass carries them round loops.
        for value in function.values().rev().chain(function.values().rev()) {
            let (inst, operands) = (&function[value], function.operands_of(value));
            let has_constant = || operands.iter().any(|&it| function.constant(it).is_some());
            let own = self.usage(value);
            let (used, usage) = match inst.op {
                Op::Load(_) | Op::Store(_) => (&operands[..1], Uses::ADDRESS),
                Op::Opaque { float: true, .. } => (operands, Uses::FLOAT),
                Op::Condition(g | ge | l | le | s | ns)
                    if function[operands[0]].op == Op::Compare =>
                {
                    (function.operands_of(operands[0]), Uses::INTEGER)
                }
                // No address is compared with a small number, but for -1.
                Op::Compare if matches!(function.constant(operands[1]), Some(1..0x1000)) => {
                    (&operands[..1], Uses::COUNTED)
                }
                Op::Shr | Op::Xor => (operands, Uses::COUNTED),
                Op::And | Op::Or if !matches!(function.constant(operands[1]), Some(-4096..16)) => {
                    (operands, Uses::COUNTED)
                }
                Op::Add | Op::Sub if inst.size < 8 => (operands, Uses::COUNTED),
                Op::Add if !has_constant() && !own.any(Uses::ADDRESS) => {
                    (operands, Uses::COUNTED.when(own.any(Uses::NUMBER)))
                }
                Op::Call(call) if call.callee == Callee::Indirect => {
                    (&operands[ARGUMENTS..], Uses::ADDRESS)
                }
                Op::Copy | Op::Fill => (&operands[2..], Uses::COUNTED),
                Op::Call(call) if let Callee::Import(name) = call.callee => {
                    (&operands[pointers::sizes(name)], Uses::COUNTED)
                }
                Op::Mul
                | Op::Shl
                | Op::Sar
                | Op::ZeroExtend
                | Op::SignExtend
                | Op::Opaque { .. } => (operands, Uses::INTEGER),
                Op::Phi(_) | Op::Select => (self.choices(value), own),
                Op::Add | Op::Sub if inst.size == 8 && has_constant() => (operands, own),
                _ => continue,
            };
            for operand in used {
                self.usage[operand.index()] |= usage;
            }
        }
    }

    /// Marks the values that something other than an integer can reach.
    fn find_possible_pointers(&mut self) {
        let function = self.function;
        // A pointer that takes more back edges than this to arrive is taken for an integer.
        for _ in 0..3 {
            for value in function.values().filter(|&it| function[it].size == 8) {
                let operands = function.operands_of(value);
                let any = |operands: &[Value]| operands.iter().any(|it| self.may_point[it.index()]);
                self.may_point[value.index()] = match function[value].op {
                    Op::Load(access) => access.class != Class::Float,
                    Op::Entry(variable) => variable.argument().is_some(),
                    Op::Result(variable) => matches!(variable, Variable::Register(_)),
                    Op::Address(_) | Op::Import(_) | Op::Frame(_) => true,
                    Op::Const(number) => self.image.is_absolute_address(number as u64),
                    Op::Add | Op::And | Op::Or | Op::Phi(_) | Op::Select => any(operands),
                    Op::Sub => any(&operands[..1]),
                    _ => false,
                };
            }
        }
    }

    fn evaluate(&self, value: Value) -> Term {
        let (inst, operands) = (&self.function[value], self.function.operands_of(value));
        let operand = |position: usize| self.of(operands[position]);
        let constant = |position: usize| self.function.constant(operands[position]);
        let may_point = self.may_point[value.index()];
        match inst.op {
            Op::Const(address) if may_point => Term::at(Base::Data, address),
            Op::Const(number) => Term::number(number, 0),
            Op::Address(address) => Term::at(Base::Data, address as i64),
            Op::Import(_) => Term::at(Base::Import(value), 0),
            Op::Frame(offset) => Term::at(Base::Frame, offset.into()),
            Op::Mul => match (constant(0), constant(1)) {
                (_, Some(by)) => operand(0).times(by),
                (Some(by), _) => operand(1).times(by),
                _ => Term::INTEGER,
            },
            Op::Shl => match constant(1) {
                Some(bits @ 0..32) => operand(0).times(1 << bits),
                _ => Term::INTEGER,
            },
            Op::ZeroExtend | Op::SignExtend if operand(0).base == Base::None => operand(0),
            // A narrow sum is the source's own index arithmetic, as in `next[level - 1]`. The
            // compiler adds an array's offset in 64 bits.
            Op::Add | Op::Sub if inst.size < 8 => Term::INTEGER,
            Op::Add => self.sum(value, operands[0], operands[1]),
            Op::Sub => match (operand(0), operand(1)) {
                (left, right) if right.base == Base::None => left.plus(right.times(-1)),
                (left, _) if self.is_integer(operands[1]) => left.strided(1),
                _ if self.usage(value).any(Uses::ADDRESS) => self.unknown(value),
                _ => Term::INTEGER,
            },
            Op::And => match constant(1) {
                // Clearing a tag, or rounding down.
                Some(-4096..0) if operand(0).base != Base::None && inst.size == 8 => operand(0),
                Some(mask) if mask != 0 => Term::number(0, 1 << mask.trailing_zeros().min(16)),
                _ => Term::INTEGER,
            },
            Op::Or => match (operand(0).base, constant(1)) {
                (Base::Value(_), Some(0..16)) if inst.size == 8 => operand(0),
                // Compilers write `or` for an addition that cannot carry.
                (Base::Frame | Base::None, Some(low @ 0..64)) => operand(0).shifted(low),
                _ => Term::INTEGER,
            },
            Op::Phi(_) | Op::Select => self.merge(value),
            _ => self.unknown(value),
        }
    }

    /// A value that is not derived from another.
    fn unknown(&self, value: Value) -> Term {
        match self.may_point[value.index()] {
            true => Term::at(Base::Value(value), 0),
            false => Term::INTEGER,
        }
    }

    fn is_integer(&self, value: Value) -> bool {
        match self.of(value).base {
            Base::Value(base) => self.usage(base).is_only(Uses::INTEGER),
            base => base == Base::None,
        }
    }

    fn sum(&self, sum: Value, left: Value, right: Value) -> Term {
        let rank = |value: Value| match self.of(value).base {
            Base::None => 0,
            Base::Value(_) if self.is_integer(value) => 1,
            Base::Value(base) => 2 + u8::from(self.usage(base).any(Uses::ADDRESS)),
            Base::Frame | Base::Data | Base::Import(_) => 4,
        };
        let ((x, a), (y, b)) = (
            multiple(self.function, left),
            multiple(self.function, right),
        );
        let (first, second) = (self.of(left), self.of(right));
        match (rank(left), rank(right)) {
            // `x + x * 2` and its like are multiplications.
            _ if x == y => self.of(x).times(a.wrapping_add(b)),
            (left, right) if left > right => first.plus(second.as_integer()),
            (left, right) if left < right => second.plus(first.as_integer()),
            (0 | 1, _) => first.as_integer().plus(second.as_integer()),
            // Either may be the pointer, so the sum is a base of its own that stands for both.
            _ => Term::at(Base::Value(sum), 0),
        }
    }

    /// The values that a phi or a select chooses from.
    pub fn choices(&self, value: Value) -> &'f [Value] {
        let skipped = usize::from(self.function[value].op == Op::Select);
        &self.function.operands_of(value)[skipped..]
    }

    fn merge(&self, value: Value) -> Term {
        let may_point = self.may_point[value.index()];
        let give_up = self.unknown(value);
        let mut step = Step {
            phi: value,
            stride: 0,
            descends: false,
            budget: STEP_BUDGET,
            seen: Vec::new(),
        };
        let (choices, mut start) = (self.choices(value), None::<Term>);
        for &choice in choices {
            if choice >= value {
                if !step.follow(self, choice) {
                    return give_up;
                }
                continue;
            }
            let term = self.of(choice);
            if may_point && term.base == Base::None || self.function[choice].op == Op::Undefined {
                continue;
            }
            start = Some(match start {
                None => term,
                Some(known) if known.base == term.base && known.offset == term.offset => {
                    known.strided(term.stride)
                }
                Some(_) if may_point => return give_up,
                Some(known) => {
                    let apart = u32::try_from(known.offset.abs_diff(term.offset)).unwrap_or(1);
                    Term::number(known.offset.min(term.offset), known.stride)
                        .strided(term.stride)
                        .strided(apart)
                }
            });
        }
        let Some(start) = start else { return give_up };
        let term = start.strided(step.stride);
        // A counter that runs down, or that the source started, is taken to reach zero.
        let is_narrow = choices.iter().any(|&it| self.function[it].size < 8);
        if term.base == Base::None && step.stride != 0 && (step.descends || is_narrow) {
            return Term::number(term.offset.rem_euclid(term.stride.into()), term.stride);
        }
        term
    }
}

/// The search for what a loop adds to a phi on each trip.
struct Step {
    phi: Value,
    stride: u32,
    descends: bool,
    budget: u32,
    seen: Vec<Value>,
}

impl Step {
    /// Whether `value` is the phi plus something.
    fn follow(&mut self, terms: &Terms, value: Value) -> bool {
        if value == self.phi || self.seen.contains(&value) {
            return true;
        }
        if value < self.phi || self.budget == 0 {
            return false;
        }
        self.budget -= 1;
        let function = terms.function;
        let operands = function.operands_of(value);
        match function[value].op {
            Op::ZeroExtend | Op::SignExtend => self.follow(terms, operands[0]),
            Op::Phi(_) | Op::Select => {
                self.seen.push(value);
                terms
                    .choices(value)
                    .iter()
                    .all(|&it| self.follow(terms, it))
            }
            op @ (Op::Add | Op::Sub) if self.follow(terms, operands[0]) => {
                let step = function
                    .constant(operands[1])
                    .map_or(multiple(function, operands[1]).1, |it| it as i32 as i64);
                self.descends |= (step < 0) == (op == Op::Add);
                let step = u32::try_from(step.unsigned_abs()).unwrap_or(1);
                self.stride = gcd(self.stride.into(), step.into()) as u32;
                true
            }
            _ => false,
        }
    }
}
