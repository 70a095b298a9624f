//! What the bytes of a record mean, for an operand that may be at any of several offsets.

use crate::flaw::{Rule, Verdict, breach, require};
use crate::value::{Byte, Form, Index, Side, ZERO};
use analysis::layout::{Encoding, Field};
use emitter::PoolId;
use serde::Deserialize;

#[derive(Clone, Deserialize)]
pub struct Layout {
    pub record_bytes: usize,
    /// In order, each with its offset in the record.
    pub fields: Vec<(Field, u16)>,
}

/// An access to a record: where it starts there, and where the operand starts in the object.
#[derive(Clone, Copy, PartialEq)]
pub struct Position {
    pub record: i64,
    pub object: i64,
}

/// What a byte of a record holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Held {
    /// The object's byte at this distance from the operand's start.
    Byte(i64),
    /// The first byte of the code for the pointer at that distance.
    Code(i64, Encoding),
    /// This byte of the 3 that the pointer at that distance has for its index into a pool.
    Lane(i64, PoolId, u8),
    /// Padding, or the rest of a code.
    Other,
}

fn stored_bytes(field: &Field) -> i64 {
    i64::from(match field.encoding {
        Encoding::Constant { .. } => 0,
        Encoding::Narrow { bytes, .. } | Encoding::Index { bytes, .. } => bytes,
        Encoding::Palette { .. } | Encoding::Hop { .. } => 1,
        Encoding::Window => 4,
        Encoding::Raw => field.size,
    })
}

/// What a field's code is when it has been loaded, and how many bytes it has.
pub fn code_form(encoding: Encoding) -> (Form, usize) {
    match encoding {
        Encoding::Index {
            target: pool,
            bytes,
            outliers,
        } => {
            let null = None;
            (
                Form::Index(Index {
                    pool,
                    bytes,
                    outliers,
                    null,
                }),
                bytes.into(),
            )
        }
        Encoding::Palette { palette } => (Form::Palette(palette), 1),
        Encoding::Hop { target, .. } => (Form::Hop(target), 1),
        _ => (Form::Window, 4),
    }
}

/// Whether a field with this encoding may be given a value of that form.
pub fn takes(encoding: Encoding, form: Form) -> bool {
    match (encoding, form) {
        (_, Form::Null) | (Encoding::Window, Form::Window) => true,
        (Encoding::Palette { palette }, Form::Palette(it)) => it == palette,
        (Encoding::Hop { target, .. }, Form::Hop(pool)) => pool == target,
        (Encoding::Index { outliers, .. }, Form::Outlier) => outliers,
        (
            Encoding::Index {
                target,
                bytes,
                outliers,
            },
            Form::Index(index),
        ) => index.pool == target && index.bytes <= bytes && (outliers || !index.outliers),
        _ => false,
    }
}

impl Layout {
    fn stride(&self) -> i64 {
        (self.fields.last()).map_or(1, |it| i64::from(it.0.offset) + i64::from(it.0.size))
    }

    /// Records repeat as their objects do, so a position may be in a later or an earlier one.
    pub fn held(&self, position: Position, distance: usize) -> Held {
        let (wanted, record_bytes) = (position.record + distance as i64, self.record_bytes as i64);
        let (cells, wanted) = (
            wanted.div_euclid(record_bytes),
            wanted.rem_euclid(record_bytes),
        );
        let found = self.fields.iter().find_map(|(field, start)| {
            let within = wanted - i64::from(*start);
            (0..stored_bytes(field))
                .contains(&within)
                .then_some((field, within))
        });
        let Some((field, within)) = found else {
            return Held::Other;
        };
        let at = cells * self.stride() + i64::from(field.offset) - position.object;
        match field.encoding {
            Encoding::Index {
                target, bytes: 3, ..
            } => Held::Lane(at, target, within as u8),
            Encoding::Index { .. } | Encoding::Window if within > 0 => Held::Other,
            Encoding::Index { .. }
            | Encoding::Window
            | Encoding::Palette { .. }
            | Encoding::Hop { .. } => Held::Code(at, field.encoding),
            _ => Held::Byte(at + within),
        }
    }

    /// If the 4 bytes at `position` have all of an index of 3: its pointer's distance, its pool and its first byte.
    pub fn triple_in(&self, position: Position) -> Option<(i64, PoolId, usize)> {
        (0..2).find_map(|first| match self.held(position, first) {
            Held::Lane(at, pool, 0) => Some((at, pool, first)),
            _ => None,
        })
    }

    /// What byte `at` of an operand at `object` must be, if the record has no room for it.
    pub fn implied(&self, side: Side, object: i64, at: usize) -> Verdict<Option<Byte>> {
        let wanted = (object + at as i64).rem_euclid(self.stride());
        let after = (self.fields).partition_point(|it| i64::from(it.0.offset) <= wanted);
        let Some((field, _)) = self.fields[..after].last() else {
            return breach(Rule::Address, "the operand starts before its object");
        };
        let (within, stored) = (wanted - i64::from(field.offset), stored_bytes(field));
        require(
            within < field.size.into(),
            Rule::Address,
            "the operand ends after its object",
        )?;
        Ok(match field.encoding {
            Encoding::Constant { value } => Some(Byte::Number((value >> (8 * within)) as u8)),
            Encoding::Narrow { signed, .. } if within >= stored => Some(match signed {
                true => Byte::Sign(side, (at as i64 - within + stored - 1) as i8),
                false => ZERO,
            }),
            _ => None,
        })
    }
}
