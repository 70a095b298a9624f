//! The encodings, as the runtime applies them, and the tables of windows and palettes.

use std::hint::select_unpredictable;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use analysis::layout::{Encoding, Field, WINDOW_BITS, low_bytes, sign_extend};
use emitter::descriptors::{
    GROUP, HOP_EXCEPTION, HOP_TO_ITSELF, OUTLIER_BIT, PALETTE_MIX, PALETTE_PLACES, PALETTE_SHIFT,
    PALETTES, WINDOW_ENTRIES, WINDOW_PROBES, WINDOWS, WindowEntry,
};

use super::exceptions::Exceptions;
use super::table;

const OUTLIER: u64 = 1 << OUTLIER_BIT;

/// Whether `code` only marks an exception.
#[inline(always)]
pub fn is_mark(field: &Field, code: u64) -> bool {
    field.is_hop() && code as u8 == HOP_EXCEPTION
}

/// For the object at `index`. `code` may have other bytes of the record above it, and is no mark.
#[inline(always)]
pub fn decode(field: &Field, index: u64, code: u64) -> u64 {
    let code = code & low_bytes(field.bytes());
    match field.encoding {
        Encoding::Constant { value } => value,
        Encoding::Narrow {
            bytes,
            signed: true,
        } => sign_extend(code, bytes.into()) as u64 & low_bytes(field.size.into()),
        Encoding::Narrow { .. } | Encoding::Raw => code,
        Encoding::Index { .. } | Encoding::Hop { .. } if code == 0 => 0,
        Encoding::Hop { target, .. } => super::get(target).address(index_after_hop(index, code)).0,
        Encoding::Index { target, .. } => decode_index(target, code),
        Encoding::Window => decode_window(code),
        Encoding::Palette { palette } => {
            places_of(palette)[code as usize % PALETTE_PLACES].load(Relaxed)
        }
    }
}

#[inline(always)]
fn index_after_hop(index: u64, code: u64) -> u64 {
    (index + code).wrapping_sub(HOP_TO_ITSELF.into())
}

/// An index field's code, which is not null.
#[inline(always)]
pub fn decode_index(target: emitter::PoolId, code: u64) -> u64 {
    if code < OUTLIER {
        super::get(target).address(code).0
    } else {
        decode_window(code - OUTLIER)
    }
}

/// For the object at `index`. `None` for a misfit or an exception.
#[inline(always)]
pub fn encode(field: &Field, index: u64, value: u64) -> Option<u64> {
    let code = value & low_bytes(field.bytes());
    match field.encoding {
        Encoding::Index { .. } | Encoding::Hop { .. } if value == 0 => Some(0),
        Encoding::Hop { target, .. } => {
            let there = super::get(target).index_of(value)?;
            let code = u8::try_from((there + u64::from(HOP_TO_ITSELF)).wrapping_sub(index)).ok()?;
            (code > HOP_EXCEPTION).then_some(code.into())
        }
        Encoding::Index {
            target,
            bytes,
            outliers,
        } => match super::get(target).index_of(value) {
            Some(index) => Some(index).filter(|&index| index <= low_bytes(bytes.into())),
            None if outliers => encode_window(value)
                .filter(|&code| code < OUTLIER)
                .map(|code| code + OUTLIER),
            None => None,
        },
        Encoding::Window => encode_window(value),
        Encoding::Palette { palette } => search(palette, value, value),
        _ => (decode(field, index, code) == value).then_some(code),
    }
}

/// Adds one field to the `words` of the objects from index `first` on, from the `code` in each row.
#[inline(always)]
pub fn decode_column(
    field: &Field,
    first: u64,
    code: impl Fn(u64) -> u64,
    words: &mut [u64],
    exceptions: &Exceptions,
) {
    let (rows, shift) = ((0..).zip(words), field.start() % 8 * 8);
    match field.encoding {
        Encoding::Raw if field.size == 8 => rows.for_each(|(row, word)| *word = code(row)),
        Encoding::Hop { target, .. } => {
            let target = super::get(target).spacing();
            for (row, word) in rows {
                let (index, code) = (first + row, code(row));
                *word = match is_mark(field, code) {
                    true => exceptions.marked(index, field),
                    false => select_unpredictable(
                        code == 0,
                        0,
                        target.address(index_after_hop(index, code)),
                    ),
                }
            }
        }
        Encoding::Index {
            target,
            outliers: false,
            ..
        } => {
            let target = super::get(target).spacing();
            for (code, word) in rows.map(|(row, word)| (code(row), word)) {
                *word = select_unpredictable(code == 0, 0, target.address(code));
            }
        }
        Encoding::Raw | Encoding::Narrow { signed: false, .. } => {
            rows.for_each(|(row, word)| *word |= code(row) << shift)
        }
        Encoding::Constant { value } => rows.for_each(|(_, word)| *word |= value << shift),
        _ => rows.for_each(|(row, word)| *word |= decode(field, first + row, code(row)) << shift),
    }
}

/// [`encode`] for one field of a group's words. The common encodings get loops whose branches do not
/// depend on the values. An error is a misfit.
#[inline(always)]
pub fn encode_column(
    field: &Field,
    first: u64,
    words: &[u64],
    exceptions: &mut Exceptions,
) -> Result<[u64; GROUP as usize], u64> {
    let mut codes = [0; GROUP as usize];
    let (shift, mask) = (field.start() % 8 * 8, low_bytes(field.size.into()));
    let values = words.iter().map(|word| word >> shift & mask);
    let (most, mut unusual) = (low_bytes(field.bytes()), false);
    match field.encoding {
        Encoding::Raw | Encoding::Narrow { signed: false, .. } => {
            for (code, value) in codes.iter_mut().zip(values.clone()) {
                (*code, unusual) = (value, unusual | (value > most));
            }
        }
        Encoding::Index { target, .. } => {
            let target = super::get(target).spacing();
            for (code, value) in codes.iter_mut().zip(values.clone()) {
                *code = target.index_of(value).unwrap_or(0);
                unusual |= (*code == 0) & (value != 0) | (*code > most);
            }
        }
        Encoding::Hop { target, .. } => {
            let target = super::get(target).spacing();
            for (index, (code, value)) in (first..).zip(codes.iter_mut().zip(values.clone())) {
                let there = target.index_of(value).unwrap_or(0);
                let hop = (there + u64::from(HOP_TO_ITSELF)).wrapping_sub(index);
                let is_near = (there != 0) & (hop > HOP_EXCEPTION.into()) & (hop <= most);
                *code = select_unpredictable(is_near, hop, 0);
                unusual |= !is_near & (value != 0);
            }
        }
        Encoding::Constant { value } => {
            unusual = values
                .clone()
                .fold(0, |differences, it| differences | it ^ value)
                != 0
        }
        _ => unusual = true,
    }
    for (index, (code, value)) in (first..)
        .zip(codes.iter_mut().zip(values))
        .filter(|_| unusual)
    {
        let found = encode(field, index, value).or_else(|| exceptions.keep(field, index, value));
        *code = found.ok_or(value)?;
    }
    Ok(codes)
}

#[inline(always)]
fn decode_window(code: u64) -> u64 {
    code.wrapping_add(table().window_deltas[(code >> WINDOW_BITS) as usize % WINDOWS].load(Relaxed))
}

#[inline(always)]
pub fn places_of(palette: u8) -> &'static [AtomicU64; PALETTE_PLACES] {
    &table().palettes[usize::from(palette) % PALETTES]
}

/// The first place that holds `wanted`, of those where `value` may be.
#[inline(always)]
fn search(palette: u8, value: u64, wanted: u64) -> Option<u64> {
    let first =
        ((value as u32).wrapping_mul(PALETTE_MIX) >> PALETTE_SHIFT).max((value != 0).into());
    (first.into()..PALETTE_PLACES as u64)
        .find(|&it| places_of(palette)[it as usize].load(Relaxed) == wanted)
}

/// Says whether the palette has `value` now. A place is never taken back, and only the lock's holder takes one.
pub fn add_to_palette(palette: u8, value: u64) -> bool {
    let place = search(palette, value, value).or_else(|| search(palette, value, 0));
    place
        .inspect(|&it| places_of(palette)[it as usize].store(value, Release))
        .is_some()
}

pub fn values_in_palette(palette: u8) -> Vec<u64> {
    places_of(palette)
        .iter()
        .map(|it| it.load(Relaxed))
        .collect()
}

fn probes(value: u64) -> impl Iterator<Item = (usize, &'static WindowEntry)> {
    let places = WINDOW_PROBES
        .into_iter()
        .map(move |probe| ((value >> WINDOW_BITS) as usize + probe) % WINDOW_ENTRIES);
    places.map(|place| (place, &table().window_entries[place]))
}

#[inline(always)]
pub fn encode_window(value: u64) -> Option<u64> {
    probes(value).find_map(|(_, entry)| {
        let offset = value.wrapping_sub(entry.start.load(Acquire));
        (offset >> WINDOW_BITS == 0).then(|| offset + entry.first_code.load(Relaxed))
    })
}

/// Hands out windows. One table serves all fields, and a window is never taken back.
#[derive(Default)]
pub struct Windows {
    used: u64,
}

impl Windows {
    pub fn remaining(&self) -> u64 {
        WINDOWS as u64 - 1 - self.used
    }

    /// The code of `value`, in a new window if it needs one.
    pub fn cover(&mut self, value: u64) -> Option<u64> {
        if let Some(code) = encode_window(value) {
            return Some(code);
        }
        let unused =
            |(place, entry): &(usize, &WindowEntry)| *place != 0 && entry.start.load(Relaxed) == 0;
        let (_, entry) = probes(value)
            .find(unused)
            .filter(|_| self.remaining() > 0)?;
        self.used += 1;
        let (start, first_code) = (
            value >> WINDOW_BITS << WINDOW_BITS,
            self.used << WINDOW_BITS,
        );
        table().window_deltas[self.used as usize].store(start.wrapping_sub(first_code), Relaxed);
        entry.first_code.store(first_code, Relaxed);
        entry.start.store(start, Release);
        encode_window(value)
    }
}
