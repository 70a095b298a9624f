//! Reads and writes the program's memory, in whichever view it is, without the lock.
//!
//! Any access here may fault: its chunk may be elsewhere, or the address may be bad. It then stops,
//! as it does for a store that the layout cannot take, and its caller finds out why.

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::{Demand, Encoding, Field, low_bytes};

use super::exceptions::Exceptions;
use super::{Generation, Handle, Misfit, Record, Wide, codec};
use crate::os::guarded::{self, Loaded};
use crate::os::phase::THREADED;
use crate::os::sys::PAGE;

/// The most that one step moves.
pub const STEP_BYTES: usize = 64;

pub enum Stopped {
    Fault,
    /// It needs the exceptions.
    Exception,
    /// The layout has to change first.
    Misfit(Misfit),
    Demand {
        offset: usize,
        len: usize,
        demand: Demand,
    },
}

/// What the caller has found out or got hold of, after an attempt that stopped.
pub enum Given<'a> {
    Nothing,
    /// The chunk is held wide.
    Held,
    Exceptions(&'a mut Exceptions),
}

impl Given<'_> {
    fn exceptions(&mut self) -> Result<&mut Exceptions, Stopped> {
        match self {
            Self::Exceptions(it) => Ok(it),
            _ => Err(Stopped::Exception),
        }
    }
}

fn succeeded(ok: bool) -> Result<(), Stopped> {
    ok.then_some(()).ok_or(Stopped::Fault)
}

/// A part of an access that lies in one object of a compressed pool.
#[derive(Clone, Copy)]
struct Part {
    generation: &'static Generation,
    index: u64,
    record: Record,
    offset: usize,
    len: usize,
}

impl Part {
    fn fields(self) -> impl Iterator<Item = &'static Field> + Clone {
        let fields = &self.generation.layout.fields()
            [self.generation.first_fields[self.offset / 8].into()..];
        fields
            .iter()
            .skip_while(move |field| field.end() <= self.offset)
            .take_while(move |field| field.start() < self.offset + self.len)
    }

    fn code(self, field: &Field) -> Result<u64, Stopped> {
        // SAFETY: reading cannot do harm, and a fault is caught.
        let Loaded { value, ok } = unsafe {
            guarded::load(
                self.record.0 + u64::from(field.record_offset),
                field.bytes(),
            )
        };
        succeeded(ok).map(|()| value)
    }

    /// With threads, what the CPU would do in one access has to be one access to the record.
    fn check_single(self) -> Result<(), Stopped> {
        let torn = THREADED.load(Relaxed)
            && self.offset % 8 + self.len <= 8
            && self.fields().filter(|field| field.bytes() > 0).count() > 1;
        if torn {
            Err(Stopped::Demand {
                offset: self.offset,
                len: self.len,
                demand: Demand::Join,
            })
        } else {
            Ok(())
        }
    }

    fn read(self, bytes: &mut [u8], mut given: Given) -> Result<(), Stopped> {
        self.check_single()?;
        let mut words = [0u64; STEP_BYTES / 8 + 1];
        let mut touched = false;
        for field in self.fields() {
            let value = if field.bytes() == 0 && touched {
                field.constant()
            } else {
                match self.code(field)? {
                    code if codec::is_mark(field, code) => {
                        given.exceptions()?.marked(self.index, field)
                    }
                    code => codec::decode(field, self.index, code),
                }
            };
            words[field.start() / 8 - self.offset / 8] |= value << (field.start() % 8 * 8);
            touched = true;
        }
        bytes.copy_from_slice(
            &words.map(u64::to_le_bytes).as_flattened()[self.offset % 8..][..self.len],
        );
        Ok(())
    }

    /// Stores whole words, as `realloc` and `memset` mostly do, and says whether it got through.
    /// What it leaves half done is done again, which only another thread could notice.
    #[inline(always)]
    fn write_words(self, words: &[[u8; 8]]) -> bool {
        let (fields, first) = (self.generation.layout.fields(), self.offset / 8);
        let mut touched = false;
        for field in &fields[self.generation.first_fields[first].into()..] {
            let Some(&word) = words.get(field.start() / 8 - first) else {
                break;
            };
            let value = u64::from_le_bytes(word) >> (field.start() % 8 * 8);
            let Some(code) = codec::encode(field, self.index, value & low_bytes(field.size.into()))
            else {
                return false;
            };
            if field.bytes() > 0 {
                let place = self.record.0 + u64::from(field.record_offset);
                // SAFETY: bytes of this record, and a fault is caught.
                touched = unsafe { guarded::store(place, code, field.bytes()) };
                if !touched {
                    break;
                }
            }
        }
        touched
    }

    /// Stores bytes that lie in numbers with room for them, as text in an object mostly does, and says whether
    /// it got through. What it leaves half done is done again, which only another thread could notice.
    #[inline(always)]
    fn write_plain(self, bytes: &[u8]) -> bool {
        let (mut touched, end) = (false, self.offset + self.len);
        for field in self.fields() {
            let (start, stored_end) = (
                field.start().max(self.offset),
                field.start() + field.bytes(),
            );
            let (kept, rest) = bytes[start - self.offset..field.end().min(end) - self.offset]
                .split_at(stored_end.min(end).saturating_sub(start));
            let constant = field.constant().to_le_bytes();
            let constant = &constant[start - field.start() + kept.len()..];
            if field.is_coded()
                || rest
                    .iter()
                    .zip(constant)
                    .any(|(byte, constant)| byte != constant)
            {
                return false;
            }
            if !kept.is_empty() {
                let place =
                    self.record.0 + u64::from(field.record_offset) + (start - field.start()) as u64;
                // SAFETY: bytes of this record, and a fault is caught.
                touched = unsafe { guarded::copy(place, kept.as_ptr() as u64, kept.len()) };
                if !touched {
                    break;
                }
            }
        }
        touched
    }

    /// Stores the bytes whose bit is set in `mask`.
    #[inline(always)]
    fn write(self, bytes: &[u8], mask: u64, given: Given) -> Result<(), Stopped> {
        let whole = mask == !0 && (self.offset | self.len).is_multiple_of(8);
        let is_done = match whole {
            _ if THREADED.load(Relaxed) => false,
            true => self.write_words(bytes.as_chunks().0),
            false => mask == !0 && self.write_plain(bytes),
        };
        if is_done {
            return Ok(());
        }
        self.write_fields(bytes, mask, given)
    }

    /// Checks every field before it stores any. An exception may get its value sooner, which only a thread could notice.
    #[inline(never)]
    fn write_fields(self, bytes: &[u8], mask: u64, mut given: Given) -> Result<(), Stopped> {
        self.check_single()?;
        // Each is a value, its offset in the record and its size. None is smaller than a byte.
        let mut stores = [MaybeUninit::<(u64, u16, u8)>::uninit(); STEP_BYTES];
        let mut count = 0;
        let mut plan = |value: u64, offset: usize, size: usize| {
            stores[count].write((value, offset as u16, size as u8));
            count += 1;
        };
        for field in self.fields() {
            let start = field.start().max(self.offset);
            let (at, skip, len) = (
                start - self.offset,
                start - field.start(),
                field.end().min(self.offset + self.len) - start,
            );
            let changed = (mask >> at) & ((1 << len) - 1);
            if changed == 0 {
                continue;
            }
            let whole_field = changed + 1 == 1 << field.size;
            if field.is_coded() && len < field.size.into() {
                return Err(Stopped::Demand {
                    offset: start,
                    len,
                    demand: Demand::Split,
                });
            }
            let value = match bytes[at..].first_chunk() {
                Some(&word) => u64::from_le_bytes(word) & low_bytes(len),
                None => bytes[at..at + len]
                    .iter()
                    .rev()
                    .fold(0, |value, &byte| value << 8 | u64::from(byte)),
            };
            let whole = field.constant() & !(low_bytes(len) << (8 * skip)) | value << (8 * skip);
            let code = match codec::encode(field, self.index, whole) {
                None if field.is_hop() => given.exceptions()?.keep(field, self.index, whole),
                code => code,
            };
            let code = code.ok_or(Stopped::Misfit(Misfit {
                offset: start,
                len,
                value,
            }))?;
            let (place, stored) = (
                usize::from(field.record_offset),
                field.bytes().saturating_sub(skip).min(len),
            );
            if stored > 0 && (whole_field || field.is_coded()) {
                plan(code, place, field.bytes());
            } else if changed + 1 == 1 << len && stored.is_power_of_two() {
                plan(value, place + skip, stored);
            } else {
                (0..stored)
                    .filter(|byte| changed >> byte & 1 != 0)
                    .for_each(|byte| plan(value >> (8 * byte), place + skip + byte, 1));
            }
        }
        for store in &stores[..count] {
            // SAFETY: `plan` has written it, and it names bytes of this record.
            unsafe {
                let (value, offset, size) = store.assume_init();
                succeeded(guarded::store(
                    self.record.0 + u64::from(offset),
                    value,
                    size.into(),
                ))?;
            }
        }
        if count == 0 {
            // The constants that were matched may be a retired generation's.
            self.code(&self.generation.layout.fields()[0])?;
        }
        Ok(())
    }
}

/// How many of `len` bytes from `address` are alike, and their object if that is compressed.
#[inline(always)]
fn first_part(address: u64, len: usize, given: &Given) -> Result<(usize, Option<Part>), Stopped> {
    let Some(pool) = super::containing(address) else {
        return Ok((len, None));
    };
    let Some(generation) = pool.generation().filter(|_| !matches!(given, Given::Held)) else {
        return Ok((len.min((PAGE - address % PAGE) as usize), None));
    };
    let (index, offset) = pool.locate(address).ok_or(Stopped::Fault)?;
    let len = len.min(pool.stride() - offset).min(if len > STEP_BYTES {
        STEP_BYTES - offset % 8
    } else {
        STEP_BYTES
    });
    Ok((
        len,
        Some(Part {
            generation,
            index,
            record: generation.record(index),
            offset,
            len,
        }),
    ))
}

/// Reads the first of `bytes`, and says how many.
#[inline(always)]
pub fn read_some(address: u64, bytes: &mut [u8], given: Given) -> Result<usize, Stopped> {
    let (len, part) = first_part(address, bytes.len(), &given)?;
    match part {
        Some(part) => part.read(&mut bytes[..len], given)?,
        // SAFETY: writes only `bytes`.
        None => succeeded(unsafe { guarded::copy(bytes.as_mut_ptr() as u64, address, len) })?,
    }
    Ok(len)
}

/// Writes the first of `bytes`, and says how many. A `mask` has a bit for each that is to be stored.
///
/// # Safety
/// The program must be writing these bytes itself.
#[inline(always)]
pub unsafe fn write_some(
    address: u64,
    bytes: &[u8],
    mask: Option<u64>,
    given: Given,
) -> Result<usize, Stopped> {
    let (len, part) = first_part(address, bytes.len(), &given)?;
    // SAFETY: the caller's.
    unsafe {
        match (part, mask) {
            (Some(part), _) => part
                .write(&bytes[..len], mask.unwrap_or(!0), given)
                .map(|()| len),
            (None, None) => {
                succeeded(guarded::copy(address, bytes.as_ptr() as u64, len)).map(|()| len)
            }
            (None, Some(mask)) => {
                succeeded(mask & 1 == 0 || guarded::store(address, bytes[0].into(), 1)).map(|()| 1)
            }
        }
    }
}

/// Where the four aligned bytes at `address` are at this moment, as they are. That is `address`
/// itself if its chunk is wide.
pub fn place_of_futex(address: u64, given: Given) -> Result<u64, Stopped> {
    let place = match first_part(address, 4, &given)?.1 {
        None => address,
        Some(part) => match part.fields().next() {
            Some(it) if it.encoding == Encoding::Raw && it.size >= 4 => {
                part.record.0 + u64::from(it.record_offset) + (part.offset - it.start()) as u64
            }
            _ => {
                let (offset, len, demand) = (part.offset, 4, Demand::Raw);
                return Err(Stopped::Demand {
                    offset,
                    len,
                    demand,
                });
            }
        },
    };
    // SAFETY: reading cannot do harm, and a fault is caught.
    succeeded(unsafe { guarded::load(place, 4) }.ok).map(|()| place)
}

impl Handle {
    /// Clears an object in one go if it can, and says so.
    ///
    /// # Safety
    /// The object must be the caller's.
    #[inline]
    pub unsafe fn zero(self, object: Wide) -> bool {
        let range = match self.generation() {
            None => Some((object.0, self.object_bytes())),
            Some(generation) => (self.index_of(object.0).filter(|_| generation.keeps_zero))
                .map(|index| (generation.record(index).0, generation.layout.record_bytes())),
        };
        // SAFETY: the caller's, and a fault is caught.
        range.is_some_and(|(start, len)| unsafe { guarded::zero(start, len) })
    }
}
