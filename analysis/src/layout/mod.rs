//! Layouts: how an object's bytes map to its record's.
//!
//! Fields tile the whole stride. Each is 1, 2, 4 or 8 bytes and naturally aligned, so none
//! crosses a word (8 aligned bytes), and each word's fields are chosen independently.

mod census;

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use census::{Census, Demand, Heap, Hints};

/// The largest object that goes to a pool.
pub const MAX_OBJECT_BYTES: usize = 1024;
/// A window covers `1 << WINDOW_BITS` addresses.
pub const WINDOW_BITS: u32 = 20;
/// Triples take an instruction more to load, so they must save one part in this many of a record.
const LEAST_SAVING_OF_TRIPLES: usize = 16;
/// 3, 5 or 9 times an operand's scale of 4 or 8.
const REACHED_BY_LEA: [usize; 5] = [12, 20, 24, 36, 40];
/// A larger record has gained no time by being padded to a power of two.
const LARGEST_PADDED: usize = 16;
const UNUSED: Encoding = Encoding::Constant { value: 0 };

/// The distance between objects in the wide view, which keeps malloc's alignment.
#[inline]
pub const fn stride_of(object_bytes: usize) -> usize {
    // `next_multiple_of` takes five instructions, in every `malloc`.
    (object_bytes + 15) & !15
}

/// The low `bytes` bytes, for 0 to 8 of them.
#[inline]
pub const fn low_bytes(bytes: usize) -> u64 {
    if bytes >= 8 {
        !0
    } else {
        (1 << (8 * bytes)) - 1
    }
}

/// The low `bytes` bytes of `value`, read as a signed integer.
#[inline]
pub const fn sign_extend(value: u64, bytes: usize) -> i64 {
    let spare = 64 - 8 * bytes;
    ((value << spare) as i64) >> spare
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "encoding", rename_all = "kebab-case")]
pub enum Encoding {
    /// Not stored.
    Constant {
        value: u64,
    },
    /// The low `bytes` bytes; the rest are zeros, or copies of the sign.
    Narrow {
        bytes: u8,
        signed: bool,
    },
    /// Null or an object's start in pool `target`. With `outliers`, a code with its top bit set
    /// is a window code instead.
    Index {
        target: u16,
        bytes: u8,
        outliers: bool,
    },
    /// A window's number and an offset into it.
    Window,
    Raw,
    /// One byte, which picks a value from this palette. Code 0 is null.
    Palette {
        palette: u8,
    },
    /// One byte: null, an object near this one in their pool `target`, or a mark that the value is an *exception*,
    /// which is kept aside. Nearly all may lead by one `usual` number of objects.
    Hop {
        target: u16,
        usual: Option<i8>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Field {
    pub offset: u16,
    pub size: u8,
    #[serde(flatten)]
    pub encoding: Encoding,
    /// Set by [`Layout::new`].
    #[serde(skip)]
    pub record_offset: u16,
}

impl Field {
    pub fn new(offset: usize, size: usize, encoding: Encoding) -> Self {
        Self {
            offset: offset as u16,
            size: size as u8,
            encoding,
            record_offset: 0,
        }
    }

    #[inline]
    pub fn start(&self) -> usize {
        self.offset.into()
    }

    #[inline]
    pub fn end(&self) -> usize {
        self.start() + usize::from(self.size)
    }

    /// Its size in the record.
    #[inline]
    pub fn bytes(&self) -> usize {
        usize::from(match self.encoding {
            Encoding::Constant { .. } => 0,
            Encoding::Narrow { bytes, .. } | Encoding::Index { bytes, .. } => bytes,
            Encoding::Palette { .. } | Encoding::Hop { .. } => 1,
            Encoding::Window => 4,
            Encoding::Raw => self.size,
        })
    }

    #[inline]
    pub fn is_pointer(&self) -> bool {
        self.target().is_some()
            || matches!(self.encoding, Encoding::Window | Encoding::Palette { .. })
    }

    /// The pool that its codes lead into.
    #[doc(hidden)]
    #[inline]
    pub fn target(&self) -> Option<u16> {
        match self.encoding {
            Encoding::Index { target, .. } | Encoding::Hop { target, .. } => Some(target),
            _ => None,
        }
    }

    #[doc(hidden)]
    #[inline]
    pub fn is_hop(&self) -> bool {
        matches!(self.encoding, Encoding::Hop { .. })
    }

    /// Whether it can only be written whole. In any other field, each byte is either stored as
    /// it is or constant.
    #[inline]
    pub fn is_coded(&self) -> bool {
        self.is_pointer() || matches!(self.encoding, Encoding::Narrow { signed: true, .. })
    }

    /// The value of the bytes that a field which is not coded leaves out.
    #[inline]
    pub fn constant(&self) -> u64 {
        if let Encoding::Constant { value } = self.encoding {
            value
        } else {
            0
        }
    }

    /// The same field, with 4 bytes if it is a *triple*: one of 3.
    #[doc(hidden)]
    pub fn without_triple(mut self) -> Self {
        match &mut self.encoding {
            Encoding::Narrow { bytes: 3, .. } if self.size == 4 => self.encoding = Encoding::Raw,
            Encoding::Narrow { bytes, .. } | Encoding::Index { bytes, .. } if *bytes == 3 => {
                *bytes = 4;
            }
            _ => {}
        }
        self
    }

    fn is_valid(&self) -> bool {
        let size = usize::from(self.size);
        matches!(size, 1 | 2 | 4 | 8)
            && self.start().is_multiple_of(size)
            && match self.encoding {
                Encoding::Constant { value } => value <= low_bytes(size),
                Encoding::Narrow { bytes, signed } => {
                    (matches!(bytes, 1 | 2 | 4) || bytes == 3 && !signed) && bytes < self.size
                }
                Encoding::Index {
                    bytes, outliers, ..
                } => size == 8 && (bytes == 4 || matches!(bytes, 1..=3) && !outliers),
                Encoding::Window | Encoding::Palette { .. } | Encoding::Hop { .. } => size == 8,
                Encoding::Raw => true,
            }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Constant { value } => write!(out, "constant {value:#x}"),
            Self::Narrow { signed: false, .. } => write!(out, "narrow"),
            Self::Narrow { signed: true, .. } => write!(out, "narrow, signed"),
            Self::Index {
                target,
                outliers: false,
                ..
            } => write!(out, "index into pool {target}"),
            Self::Index { target, .. } => write!(out, "index into pool {target}, with outliers"),
            Self::Window => write!(out, "window"),
            Self::Raw => write!(out, "raw"),
            Self::Palette { .. } => write!(out, "palette"),
            Self::Hop { usual: None, .. } => write!(out, "hop"),
            Self::Hop {
                usual: Some(usual), ..
            } => write!(out, "hop, usually by {usual:+}"),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the field at offset {0} is misaligned, overlaps another, lies outside the object or has an impossible encoding"
)]
pub struct BadField(pub u16);

/// Whether record fields must be naturally aligned. That costs padding, and is needed only for
/// accesses to be atomic, so a program pays for it once it has threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    Tight,
    Aligned,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    fields: Vec<Field>,
    record_bytes: usize,
}

impl Layout {
    /// Places `fields` in a record. Bytes of the stride that they leave out are constant zero.
    pub fn new(stride: usize, fields: &[Field], packing: Packing) -> Result<Self, BadField> {
        let mut given = fields.to_vec();
        given.sort_by_key(|field| field.offset);
        let mut fields = Vec::new();
        for field in given {
            let end = fields.last().map_or(0, Field::end);
            if !field.is_valid() || field.start() < end || field.end() > stride {
                return Err(BadField(field.offset));
            }
            fields.extend(tile(end..field.start(), UNUSED));
            fields.push(field);
        }
        fields.extend(tile(fields.last().map_or(0, Field::end)..stride, UNUSED));

        // A triple takes two stores, which another thread could come between. One that is all of
        // its record has no byte beside it to be loaded with. Hops have mostly been triples, and may be again.
        let roomy = Self::place(
            fields.iter().map(|it| it.without_triple()).collect(),
            packing,
        );
        let tight = Self::place(fields, packing);
        let saved = roomy.record_bytes.saturating_sub(tight.record_bytes);
        let has_triples = packing == Packing::Tight
            && tight.record_bytes > 3
            && (saved * LEAST_SAVING_OF_TRIPLES >= roomy.record_bytes
                || tight.fields.iter().any(Field::is_hop));
        Ok(if has_triples {
            tight.for_searches()
        } else {
            roomy
        })
    }

    /// Each step down a tree waits for a triple's mask, and then for a multiplication by the size of a record. A byte
    /// more is worth it if that leaves only an `lea` to wait for, and makes the record a multiple of 4.
    fn for_searches(mut self) -> Self {
        let is_link = |it: &&Field| matches!(it.encoding, Encoding::Index { bytes: 3, .. });
        let links = Vec::from_iter(self.fields.iter().filter(is_link).map(|it| it.encoding));
        let is_tree = links.windows(2).any(|it| it[0] == it[1]);
        if is_tree && REACHED_BY_LEA.contains(&(self.record_bytes + 1)) {
            self.record_bytes += 1;
        }
        self
    }

    fn place(mut fields: Vec<Field>, packing: Packing) -> Self {
        // Largest first needs no padding inside, and keeps arrays and inline text contiguous.
        let mut used = 0;
        for bytes in [8, 4, 3, 2, 1] {
            for field in fields.iter_mut().filter(|field| field.bytes() == bytes) {
                field.record_offset = used as u16;
                used += bytes;
            }
        }
        let largest = fields.iter().map(Field::bytes).max().unwrap_or(0);
        // Never empty: an access to a constant field touches its record to notice a switch.
        let used = used.max(1);
        let aligned = used.next_multiple_of(largest.next_power_of_two());
        // A power of two never straddles a cache line and indexes without a multiplication.
        let nearly_free = aligned.is_power_of_two()
            && (aligned - used) * 8 <= aligned
            && aligned <= LARGEST_PADDED;
        let record_bytes = if packing == Packing::Aligned || nearly_free {
            aligned
        } else {
            used
        };
        Self {
            fields,
            record_bytes,
        }
    }

    /// The same fields, with the two words at each offset in `pairs` together at a multiple of 16,
    /// where one instruction can move both atomically. Words that are not raw stay where they are.
    #[doc(hidden)]
    pub fn with_pairs(mut self, pairs: &[usize]) -> Self {
        let is_paired = |field: &Field| pairs.contains(&(field.start() & !15));
        let mut words: Vec<_> = self
            .fields
            .iter_mut()
            .filter(|it| it.bytes() == 8)
            .collect();
        words.sort_by_key(|word| !is_paired(word));
        if words.first().is_some_and(|word| is_paired(word)) {
            self.record_bytes = self.record_bytes.next_multiple_of(16);
        }
        for (record_offset, word) in (0..).step_by(8).zip(words) {
            word.record_offset = record_offset;
        }
        self
    }

    #[inline]
    pub fn fields(&self) -> &[Field] {
        &self.fields
    }

    #[inline]
    pub fn record_bytes(&self) -> usize {
        self.record_bytes
    }

    #[inline]
    pub fn stride(&self) -> usize {
        self.fields.last().map_or(0, Field::end)
    }

    /// The fields that hold any of the `len` bytes at `offset`.
    pub fn overlapping(&self, offset: usize, len: usize) -> &[Field] {
        let rest = &self.fields[self.fields.partition_point(|field| field.end() <= offset)..];
        let inside = rest.iter().take_while(|field| field.start() < offset + len);
        &rest[..inside.count()]
    }

    /// Whether it saves enough to pay for translating every access.
    pub fn is_worthwhile(&self) -> bool {
        self.record_bytes * 8 <= self.stride() * 7
    }
}

/// Cuts `bytes` into naturally aligned fields.
pub(crate) fn tile(mut bytes: Range<usize>, encoding: Encoding) -> impl Iterator<Item = Field> {
    std::iter::from_fn(move || {
        let at = bytes.start;
        let size = 1 << (at | 8).trailing_zeros().min(bytes.len().checked_ilog2()?);
        bytes.start += size;
        Some(Field::new(at, size, encoding))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packs_largest_first_and_pads_gaps() {
        let fields = [
            Field::new(
                0,
                4,
                Encoding::Narrow {
                    bytes: 1,
                    signed: false,
                },
            ),
            Field::new(8, 8, Encoding::Window),
            Field::new(16, 8, Encoding::Raw),
        ];
        let tight = Layout::new(32, &fields, Packing::Tight).unwrap();
        let placed: Vec<_> = tight
            .fields()
            .iter()
            .map(|f| (f.offset, f.record_offset))
            .collect();
        assert_eq!(placed, [(0, 12), (4, 0), (8, 8), (16, 0), (24, 0)]);
        assert_eq!(tight.record_bytes(), 13);
        assert_eq!(tight.overlapping(2, 7).len(), 3);
        assert_eq!(
            Layout::new(32, &fields, Packing::Aligned)
                .unwrap()
                .record_bytes(),
            16
        );
    }

    #[test]
    fn triples_are_kept_only_where_they_pay_and_cannot_tear() {
        let triple = Field::new(
            0,
            8,
            Encoding::Narrow {
                bytes: 3,
                signed: false,
            },
        );
        let record_bytes = |words: usize, packing| {
            let raw = (1..=words).map(|word| Field::new(8 * word, 8, Encoding::Raw));
            let fields: Vec<Field> = raw.chain([triple]).collect();
            Layout::new(64, &fields, packing).unwrap().record_bytes()
        };
        assert_eq!(
            [0, 1, 2].map(|it| record_bytes(it, Packing::Tight)),
            [4, 11, 20]
        );
        let aligned = Layout::new(16, &[triple], Packing::Aligned).unwrap();
        assert_eq!(aligned.fields()[0].bytes(), 4);
    }

    #[test]
    fn only_a_trees_record_gets_a_byte_to_be_reached_by_lea() {
        let record_bytes = |targets: [u16; 2]| {
            let link = |target| Encoding::Index {
                target,
                bytes: 3,
                outliers: false,
            };
            let fields = [
                Field::new(0, 8, link(targets[0])),
                Field::new(8, 8, link(targets[1])),
                Field::new(16, 4, Encoding::Raw),
                Field::new(20, 1, Encoding::Raw),
            ];
            Layout::new(32, &fields, Packing::Tight)
                .unwrap()
                .record_bytes()
        };
        assert_eq!([[0, 0], [0, 1]].map(record_bytes), [12, 11]);
    }

    #[test]
    fn pairs_come_first_and_align_the_record() {
        let fields = [8, 16, 24].map(|offset| Field::new(offset, 8, Encoding::Raw));
        let plain = Layout::new(64, &fields, Packing::Aligned).unwrap();
        assert_eq!(plain.clone().with_pairs(&[]), plain);
        let paired = plain.with_pairs(&[16]);
        let placed = paired.overlapping(8, 24).iter().map(|it| it.record_offset);
        assert_eq!(placed.collect::<Vec<_>>(), [16, 0, 8]);
        assert_eq!(paired.record_bytes(), 32);
    }

    #[test]
    fn refuses_impossible_fields() {
        let raw = Field::new(0, 8, Encoding::Raw);
        for bad in [
            Field::new(4, 4, Encoding::Raw),
            Field::new(12, 8, Encoding::Raw),
            Field::new(16, 8, Encoding::Raw),
            Field::new(8, 4, Encoding::Window),
            Field::new(8, 1, Encoding::Constant { value: 256 }),
        ] {
            assert!(
                Layout::new(16, &[raw, bad], Packing::Tight).is_err(),
                "{bad:?}"
            );
        }
    }
}
