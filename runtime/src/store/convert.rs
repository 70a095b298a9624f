//! Turns objects from one layout into another.

use std::ops::Range;

use analysis::layout::{Encoding, Field};
use emitter::descriptors::GROUP;

use super::codec;
use super::exceptions::Exceptions;
use crate::os::sys;

/// A value that the `len` bytes at `offset` of an object have no room for.
#[derive(Clone, Copy)]
pub struct Misfit {
    pub offset: usize,
    pub len: usize,
    pub value: u64,
}

/// Where the fields of a pool's objects are in some view.
#[derive(Clone, Copy)]
pub struct Place {
    /// Of index 0.
    pub base: u64,
    pub step: u64,
}

impl Place {
    pub fn of(self, index: u64) -> u64 {
        self.base.wrapping_add(index * self.step)
    }

    /// Whether these objects are all zeros, as on pages that have only been read.
    ///
    /// # Safety
    /// They must be mapped, and nothing may be writing to them.
    pub unsafe fn is_blank(self, indices: Range<u64>) -> bool {
        // SAFETY: the caller's.
        let (words, rest) =
            unsafe { sys::memory(self.of(indices.start)..self.of(indices.end)) }.as_chunks();
        words.iter().all(|it| *it == [0; 8]) && rest.iter().all(|&it| it == 0)
    }
}

/// The wide view, seen as a layout of raw words.
pub fn wide_fields(stride: usize) -> Vec<Field> {
    (0..stride)
        .step_by(8)
        .map(|offset| Field {
            record_offset: offset as u16,
            ..Field::new(offset, 8, Encoding::Raw)
        })
        .collect()
}

/// Turns objects from one set of fields into another, a group and a word at a time, so that each
/// inner loop has one encoding and stays in the cache.
pub struct Converter {
    /// Bytes that stay as they are: (from, to, how many).
    copies: Vec<(u64, u64, usize)>,
    /// The old and new fields of each other word.
    words: Vec<(Vec<Field>, Vec<Field>)>,
}

impl Converter {
    pub fn new(from: &[Field], to: &[Field]) -> Self {
        let words = |fields| <[Field]>::chunk_by(fields, |a, b| a.offset / 8 == b.offset / 8);
        let (mut copies, mut changed) = (Vec::new(), Vec::new());
        for (old, new) in words(from).zip(words(to)) {
            let same = |(old, new): (&Field, &Field)| {
                old.size == new.size && keeps_codes(old.encoding, new.encoding)
            };
            if old.len() == new.len() && old.iter().zip(new).all(same) {
                let stored = old.iter().zip(new).filter(|(old, _)| old.bytes() > 0);
                copies.extend(stored.map(|(old, new)| {
                    (
                        u64::from(old.record_offset),
                        u64::from(new.record_offset),
                        old.bytes(),
                    )
                }));
            } else {
                changed.push((old.to_vec(), new.to_vec()));
            }
        }
        copies.sort_unstable();
        copies.dedup_by(|next, run| {
            let adjacent = (run.0 + run.2 as u64, run.1 + run.2 as u64) == (next.0, next.1);
            run.2 += if adjacent { next.2 } else { 0 };
            adjacent
        });
        Self {
            copies,
            words: changed,
        }
    }

    /// Objects that are not `live` may get any values.
    ///
    /// # Safety
    /// Both places must be mapped for `indices`, which lie in one group, and may not overlap.
    pub unsafe fn convert(
        &self,
        from: Place,
        to: Place,
        indices: Range<u64>,
        live: u64,
        exceptions: &mut Exceptions,
    ) -> Result<(), Misfit> {
        for &(source, target, len) in &self.copies {
            // SAFETY: the caller's.
            unsafe {
                copy_column(
                    from.of(indices.start) + source,
                    from.step,
                    to.of(indices.start) + target,
                    to.step,
                    len,
                    indices.end - indices.start,
                )
            };
        }
        for (old, new) in &self.words {
            let mut words = [0; GROUP as usize];
            let words = &mut words[..(indices.end - indices.start) as usize];
            for field in old {
                let address = from.of(indices.start) + u64::from(field.record_offset);
                macro_rules! decode {
                    ($unit:ty) => {
                        // SAFETY: the caller's. No more than the field is read, as the next page may be another chunk's.
                        codec::decode_column(field, indices.start, |row| unsafe {
                            ((address + row * from.step) as *const $unit).read_unaligned().into()
                        }, words, exceptions)
                    };
                }
                match field.bytes() {
                    0 => codec::decode_column(field, indices.start, |_| 0, words, exceptions),
                    1 => decode!(u8),
                    2 => decode!(u16),
                    // SAFETY: as above.
                    3 => codec::decode_column(
                        field,
                        indices.start,
                        |row| unsafe {
                            let [low, middle, high] =
                                *((address + row * from.step) as *const [u8; 3]);
                            u32::from_le_bytes([low, middle, high, 0]).into()
                        },
                        words,
                        exceptions,
                    ),
                    4 => decode!(u32),
                    _ => decode!(u64),
                }
            }
            let shifted = |field: &Field| field.constant() << (field.start() % 8 * 8);
            let neutral = new.iter().map(shifted).sum();
            let mut dead = !live >> (indices.start % GROUP);
            while dead != 0 {
                if let Some(word) = words.get_mut(dead.trailing_zeros() as usize) {
                    *word = neutral;
                }
                dead &= dead - 1;
            }
            for field in new {
                let codes = codec::encode_column(field, indices.start, words, exceptions).map_err(
                    |value| Misfit {
                        offset: field.start(),
                        len: field.size.into(),
                        value,
                    },
                )?;
                if field.bytes() == 0 {
                    continue;
                }
                let address = to.of(indices.start) + u64::from(field.record_offset);
                let (first, count) = (codes.as_ptr() as u64, words.len() as u64);
                // SAFETY: the caller's.
                unsafe { copy_column(first, 8, address, to.step, field.bytes(), count) };
            }
        }
        Ok(())
    }
}

fn keeps_codes(old: Encoding, new: Encoding) -> bool {
    match old {
        Encoding::Index { target, bytes, .. } => {
            old == new
                || new
                    == Encoding::Index {
                        target,
                        bytes,
                        outliers: true,
                    }
        }
        _ => old == new,
    }
}

/// Copies `len` bytes `count` times, at these steps.
///
/// # Safety
/// All of that must be mapped.
unsafe fn copy_column(from: u64, from_step: u64, to: u64, to_step: u64, len: usize, count: u64) {
    let size = 1 << len.ilog2().min(4);
    for offset in (0..len)
        .step_by(size)
        .map(|offset| offset.min(len - size) as u64)
    {
        macro_rules! copy {
            ($unit:ty) => {
                for row in 0..count {
                    // SAFETY: the caller's.
                    unsafe {
                        ((to + offset + row * to_step) as *mut $unit).write_unaligned(
                            ((from + offset + row * from_step) as *const $unit).read_unaligned(),
                        )
                    };
                }
            };
        }
        match size {
            1 => copy!(u8),
            2 => copy!(u16),
            4 => copy!(u32),
            8 => copy!(u64),
            _ => copy!(u128),
        }
    }
}
