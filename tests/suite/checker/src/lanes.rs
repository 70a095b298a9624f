//! Instructions that move or clear the bytes of a 32-bit register, as those for a field of 3 bytes do.

use crate::machine::Machine;
use crate::value::{Byte, Form, Index, Lane, Value, ZERO};

/// For each byte of a result, the byte of the input that it is, or `None` for zero.
pub type Shuffle = [Option<usize>; 4];

pub const SWAPPED: Shuffle = [Some(3), Some(2), Some(1), Some(0)];
pub const WITHOUT_LOWEST: Shuffle = [None, Some(1), Some(2), Some(3)];
const OF_TRIPLE: [Lane; 4] = [Lane::Code(0), Lane::Code(1), Lane::Code(2), Lane::Zero];

/// What `and` or `shr` does with this number, if it leaves each byte whole.
pub fn shuffle_of(name: &str, number: i64) -> Option<Shuffle> {
    let bytes = (number as u32).to_le_bytes();
    match name {
        "and" if bytes.iter().all(|it| matches!(it, 0 | 0xff)) => {
            Some(std::array::from_fn(|at| (bytes[at] != 0).then_some(at)))
        }
        "shr" if matches!(number, 8 | 16 | 24) => Some(std::array::from_fn(|at| {
            Some(at + number as usize / 8).filter(|&it| it < 4)
        })),
        _ => None,
    }
}

/// What a load of so many bytes of an index has, from its byte `first` on.
pub fn part(first: u8, size: usize) -> Option<[Lane; 4]> {
    let lane = |at: usize| {
        OF_TRIPLE[if at < size {
            usize::from(first) + at
        } else {
            3
        }]
    };
    (usize::from(first) + size <= 3).then(|| std::array::from_fn(lane))
}

/// The first two bytes become the last two. The last two must be zeros, or a shift of all 64 bits would keep them.
pub fn raised(value: Value) -> Value {
    match value.form {
        Form::Lanes(pool, [first, second, Lane::Zero, Lane::Zero]) => {
            value.with(Form::Lanes(pool, [Lane::Zero, Lane::Zero, first, second]))
        }
        _ => Value::default(),
    }
}

/// What `or` makes of two parts of one field's index.
pub fn united(machine: &Machine, value: Value, other: &Value) -> Option<Value> {
    let ((pool, ours), (_, theirs)) = of(&value).zip(of(other))?;
    value
        .names
        .word
        .filter(|&it| other.names.word == Some(it))?;
    let lanes = std::array::from_fn(|at| match (ours[at], theirs[at]) {
        (Lane::Zero, lane) | (lane, Lane::Zero) => lane,
        _ => Lane::Other,
    });
    Some(shuffled(
        machine,
        value.with(Form::Lanes(pool, lanes)),
        lowest(4),
    ))
}

pub fn lowest(size: usize) -> Shuffle {
    std::array::from_fn(|at| (at < size).then_some(at))
}

/// The pool and the lanes of an index that fits 3 bytes, or of its parts.
pub fn of(value: &Value) -> Option<(u16, [Lane; 4])> {
    match value.form {
        Form::Index(index) if index.bytes <= 3 && !index.outliers => Some((index.pool, OF_TRIPLE)),
        Form::Lanes(pool, lanes) => Some((pool, lanes)),
        _ => None,
    }
}

pub fn shuffled(machine: &Machine, value: Value, shuffle: Shuffle) -> Value {
    if let Some((pool, lanes)) = of(&value) {
        return value.with(
            match shuffle.map(|it| it.map_or(Lane::Zero, |at| lanes[at])) {
                OF_TRIPLE => Form::Index(Index {
                    null: None,
                    ..Index::of_object(pool, 3)
                }),
                lanes => Form::Lanes(pool, lanes),
            },
        );
    }
    let bytes = machine.bytes(&value);
    let byte = |at: usize| -> Option<Byte> { Some(bytes[(*shuffle.get(at)?)?]) };
    std::array::from_fn(|at| byte(at).unwrap_or(ZERO)).into()
}
