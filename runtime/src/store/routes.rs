//! A layout as a table, for the generic routines in `kernel`: a [`Header`], then an [`Entry`] for each
//! word of an object. It never changes, so a thread may be reading it during a switch.

use analysis::layout::{Encoding, Field, low_bytes};
use emitter::PoolId;

use super::{Generation, Handle, codec};
use crate::os::sys::address_of;

#[repr(C)]
pub struct Header {
    pub base: u64,
    /// Of the stride, in units of 2^-64.
    pub reciprocal: u64,
    pub capacity: u64,
    pub stride: u64,
    pub record_bytes: u64,
    pub pool_base: u64,
    unused: [u64; 2],
}

/// The values of [`Entry::kind`].
pub mod kind {
    /// Its value is `(code ^ operand) + addend`.
    pub const NUMBER: u8 = 0;
    /// Its value is `code * operand + addend`, unless it is null or an outlier.
    pub const INDEX: u8 = 1;
    /// With one byte stored, its code is a place in the palette at `operand` instead.
    pub const WINDOW: u8 = 2;
    /// A word of several numbers. `mask` is the address of an entry for each of its bytes.
    pub const SPLIT: u8 = 3;
    /// It leads to an index, as above. `mask` is the address of its pool's shelves, and `end` the number of its word.
    pub const HOP: u8 = 4;
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Entry {
    /// The bits of the code, in the 8 bytes at `record_offset`.
    pub mask: u64,
    pub operand: u64,
    pub addend: u64,
    pub record_offset: u16,
    pub kind: u8,
    /// The field's size in the record, and where it ends in its word.
    pub stored: u8,
    pub end: u8,
    /// The bits of a word that are beyond the field's size, and beyond its end. An index has there
    /// the zeros that its stride ends in, and whether it may be an outlier.
    pub above_size: u8,
    pub above_end: u8,
    /// The sizes that a load from here may have and, four bits up, those that a store may.
    pub sizes: u8,
}

const _: () = assert!(size_of::<Entry>() == 32 && size_of::<Header>() == 64);

impl Entry {
    fn into_pool(self, target: PoolId, outliers: bool) -> Self {
        let target = super::get(target);
        Self {
            kind: kind::INDEX,
            operand: target.stride() as u64,
            addend: target.base(),
            above_size: target.stride().trailing_zeros() as u8,
            above_end: outliers.into(),
            ..self
        }
    }

    fn of(field: &Field, sizes: u8) -> Self {
        let (stored, end) = (field.bytes(), field.start() % 8 + usize::from(field.size));
        let plain = Self {
            kind: kind::NUMBER,
            mask: low_bytes(stored),
            operand: field.constant(),
            record_offset: field.record_offset,
            stored: stored as u8,
            end: end as u8,
            above_size: 64 - 8 * field.size,
            above_end: 64 - 8 * end as u8,
            sizes,
            ..Self::default()
        };
        match field.encoding {
            Encoding::Narrow { signed: true, .. } => {
                let sign = 1u64 << (8 * stored - 1);
                Self {
                    operand: sign,
                    addend: sign.wrapping_neg(),
                    ..plain
                }
            }
            Encoding::Index {
                target, outliers, ..
            } => plain.into_pool(target, outliers),
            Encoding::Hop { target, .. } => Self {
                kind: kind::HOP,
                mask: address_of(&super::get(target).pool.shelves),
                end: (field.start() / 8) as u8,
                ..plain.into_pool(target, false)
            },
            Encoding::Window => Self {
                kind: kind::WINDOW,
                ..plain
            },
            Encoding::Palette { palette } => Self {
                kind: kind::WINDOW,
                operand: address_of(codec::places_of(palette)),
                ..plain
            },
            _ => plain,
        }
    }
}

/// With threads, an access may touch only one stored field, and a store may not keep a part of one.
fn sizes_at(word: &[Field], byte: usize, threaded: bool) -> u8 {
    let bits = |size: usize| {
        let (start, end) = (word[0].start() + byte, word[0].start() + byte + size);
        let mut stored =
            (word.iter()).filter(|it| it.bytes() > 0 && it.start() < end && it.end() > start);
        let is_single = !threaded || stored.clone().count() <= 1;
        let is_whole = !threaded || stored.all(|it| it.start() >= start && it.end() <= end);
        (u8::from(is_single) | u8::from(is_single && is_whole) << 4) * size as u8
    };
    [1, 2, 4, 8]
        .into_iter()
        .filter(|size| byte + size <= 8)
        .map(bits)
        .sum()
}

/// Returns the table's address. Like its generation, it is never freed.
pub(super) fn build(pool: Handle, generation: &Generation, threaded: bool) -> u64 {
    let words = || (generation.layout.fields()).chunk_by(|a, b| a.offset / 8 == b.offset / 8);
    let (first, splits) = (
        size_of::<Header>() / size_of::<Entry>(),
        words().filter(|it| it.len() > 1),
    );
    let mut next = first + pool.stride() / 8;
    let entries = vec![Entry::default(); next + 8 * splits.count()].leak();
    for (position, word) in (first..).zip(words()) {
        entries[position] = if let [field] = word {
            let parts = if threaded && field.bytes() > 0 {
                0x80
            } else {
                0xf0
            };
            Entry::of(field, parts | 0x0f)
        } else {
            for (byte, entry) in entries[next..][..8].iter_mut().enumerate() {
                let field = &word[word.partition_point(|it| it.end() <= word[0].start() + byte)];
                *entry = Entry::of(field, sizes_at(word, byte, threaded));
            }
            next += 8;
            Entry {
                kind: kind::SPLIT,
                mask: address_of(&entries[next - 8]),
                ..Entry::default()
            }
        };
    }
    let header = Header {
        base: pool.base(),
        reciprocal: u64::MAX / pool.stride() as u64 + 1,
        capacity: generation.capacity,
        stride: pool.stride() as u64,
        record_bytes: generation.layout.record_bytes() as u64,
        pool_base: generation.pool_base,
        unused: [0; 2],
    };
    // SAFETY: the first entries were left for it, and both types are aligned as words are.
    unsafe { entries.as_mut_ptr().cast::<Header>().write(header) };
    address_of(entries)
}
