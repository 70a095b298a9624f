//! The size of an allocation, as a formula in the allocating function's arguments.

use lifter::model::pointers::Factor;
use lifter::ssa::{Function, Op, Value};
use serde::{Deserialize, Serialize};

use super::gcd;
use super::term::multiple;

/// How many operations deep a size is followed.
const DEPTH: u32 = 8;

/// `constant + scale * factor`. It is fixed when `scale` is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub constant: i32,
    pub scale: u32,
    #[serde(with = "StoredFactor")]
    factor: Factor,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Factor")]
enum StoredFactor {
    Unknown,
    Argument(u8),
    Product(u8, u8),
}

impl Size {
    pub const UNKNOWN: Size = Size::exactly(Factor::Unknown);

    pub const fn exactly(factor: Factor) -> Size {
        Size {
            constant: 0,
            scale: 1,
            factor,
        }
    }

    fn new(constant: i64, scale: u64, factor: Factor) -> Size {
        let factor = if scale == 0 { Factor::Unknown } else { factor };
        match (constant.try_into(), scale.try_into()) {
            (Ok(constant), Ok(scale)) => Size {
                constant,
                scale,
                factor,
            },
            _ => Size::UNKNOWN,
        }
    }

    pub fn fixed(self) -> Option<u64> {
        u64::try_from(self.constant)
            .ok()
            .filter(|_| self.scale == 0)
    }

    /// Whether the arguments decide it.
    pub fn is_given(self) -> bool {
        self.factor != Factor::Unknown
    }

    /// The same size, seen from where the arguments mean nothing.
    pub fn without_arguments(self) -> Size {
        Size {
            factor: Factor::Unknown,
            ..self
        }
    }

    /// The size at a call with these arguments.
    pub fn substitute(self, arguments: &[Size]) -> Size {
        let argument = |at: u8| *arguments.get(usize::from(at)).unwrap_or(&Size::UNKNOWN);
        let factor = match self.factor {
            Factor::Unknown => return self,
            Factor::Argument(position) => argument(position),
            Factor::Product(first, second) => argument(first).times(argument(second)),
        };
        factor
            .times(Size::number(self.scale.into()))
            .plus(Size::number(self.constant.into()))
    }

    /// A size that covers both.
    pub fn either(self, other: Size) -> Size {
        // Wrappers ask for one byte instead of none, and `new[]` for -1 bytes on overflow.
        let is_guard = |size: Size| size.scale == 0 && size.constant <= 1;
        match (self, other) {
            _ if self == other => self,
            (kept, guard) | (guard, kept) if is_guard(guard) && kept.scale != 0 => kept,
            _ => {
                let apart = self.constant.abs_diff(other.constant).into();
                let scale = gcd(apart, gcd(self.scale.into(), other.scale.into()));
                let least = self.constant.min(other.constant);
                Size::new(least.into(), scale, Factor::Unknown)
            }
        }
    }

    fn number(constant: i64) -> Size {
        Size::new(constant, 0, Factor::Unknown)
    }

    fn plus(self, other: Size) -> Size {
        let (own, others) = (u64::from(self.scale), u64::from(other.scale));
        let (scale, factor) = match (own, others) {
            (_, 0) => (own, self.factor),
            (0, _) => (others, other.factor),
            _ if self.factor == other.factor && self.factor != Factor::Unknown => {
                (own + others, self.factor)
            }
            _ => (gcd(own, others), Factor::Unknown),
        };
        let constant = i64::from(self.constant) + i64::from(other.constant);
        Size::new(constant, scale, factor)
    }

    fn times(self, other: Size) -> Size {
        match (self, other) {
            (size, by) | (by, size) if by.scale == 0 => {
                let scale = u64::from(size.scale) * u64::from(by.constant.unsigned_abs());
                let constant = i64::from(size.constant) * i64::from(by.constant);
                Size::new(constant, scale, size.factor)
            }
            _ => match (self.factor, other.factor, self.constant, other.constant) {
                (Factor::Argument(first), Factor::Argument(second), 0, 0) => {
                    let scale = u64::from(self.scale) * u64::from(other.scale);
                    Size::new(0, scale, Factor::Product(first, second))
                }
                _ => Size::UNKNOWN,
            },
        }
    }

    pub fn of(function: &Function, value: Value) -> Size {
        Size::follow(function, value, DEPTH)
    }

    fn follow(function: &Function, value: Value, depth: u32) -> Size {
        let operands = function.operands_of(value);
        // A choice costs more depth, which bounds the work for one size.
        let operand = |position: usize, cost| {
            Size::follow(function, operands[position], depth.saturating_sub(cost))
        };
        let constant = |position: usize| function.constant(operands[position]);
        match function[value].op {
            Op::Const(number) => Size::number(number),
            Op::Entry(it) if let Some(at) = it.argument() => {
                Size::exactly(Factor::Argument(at as u8))
            }
            _ if depth == 0 => Size::UNKNOWN,
            Op::ZeroExtend | Op::SignExtend => operand(0, 1),
            Op::Add => match [0, 1].map(|position| multiple(function, operands[position])) {
                // `n + n * 4` is how a compiler multiplies by 5.
                [(x, a), (y, b)] if x == y => {
                    Size::follow(function, x, depth - 1).times(Size::number(a.wrapping_add(b)))
                }
                _ => operand(0, 1).plus(operand(1, 1)),
            },
            Op::Sub if let Some(number) = constant(1) => {
                operand(0, 1).plus(Size::number(number.wrapping_neg()))
            }
            Op::Mul => operand(0, 1).times(operand(1, 1)),
            Op::Shl if let Some(bits @ 0..31) = constant(1) => {
                operand(0, 1).times(Size::number(1 << bits))
            }
            Op::Select => operand(1, 3).either(operand(2, 3)),
            Op::Phi(_) if operands.len() <= 4 && operands.iter().all(|&it| it < value) => {
                let sizes = (0..operands.len()).map(|position| operand(position, 3));
                sizes.reduce(Size::either).unwrap_or(Size::UNKNOWN)
            }
            _ => Size::UNKNOWN,
        }
    }
}
