//! Reads and writes the program's memory, in whichever view it is, without the lock.
//!
//! Any access here may fault: the pool may switch, or the address may be bad. The fault handler
//! makes the routine return a failure instead. If a switch was the cause, the access starts again.

use std::arch::global_asm;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use analysis::layout::{Demand, Field, low_bytes};

use super::{Generation, Handle, codec};
use crate::engine::{self, EPOCH, THREADED};

/// The most that one step moves.
pub const CHUNK: usize = 64;
/// The governor looks at a pool after this many slow accesses.
const GOVERN_EVERY: u64 = 1 << 16;

#[repr(C)]
struct Loaded {
    value: u64,
    ok: bool,
}

global_asm!(
    ".macro ptrpress_routine name; .globl \\name; .hidden \\name; \\name:; .endm",
    ".text",
    ".cfi_startproc",
    "ptrpress_routine ptrpress_load",
    "mov rax, [rdi]; mov edx, 1; ret",
    "ptrpress_routine ptrpress_store",
    "mov eax, 1; cmp edx, 4; ja 8f; je 4f; cmp edx, 1; je 3f",
    "mov [rdi], si; ret",
    "3: mov [rdi], sil; ret",
    "4: mov [rdi], esi; ret",
    "8: mov [rdi], rsi; ret",
    "ptrpress_routine ptrpress_zero",
    "mov eax, 1; cmp rsi, 16; jb 3f; xorps xmm0, xmm0; lea rcx, [rdi + rsi - 16]",
    "2: movups [rdi], xmm0; add rdi, 16; cmp rdi, rcx; jb 2b; movups [rcx], xmm0; ret",
    "3: cmp esi, 4; jb 5f; lea rcx, [rdi + rsi - 4]",
    "4: mov dword ptr [rdi], 0; add rdi, 4; cmp rdi, rcx; jb 4b; mov dword ptr [rcx], 0; ret",
    "5: mov byte ptr [rdi + rsi - 1], 0; dec esi; jnz 5b; ret",
    "ptrpress_routine ptrpress_copy",
    "mov eax, 1; cmp rdx, 8; jb 4f",
    "2: mov rcx, [rsi]; mov [rdi], rcx; add rsi, 8; add rdi, 8; sub rdx, 8; cmp rdx, 8; jae 2b",
    "4: test edx, edx; jz 6f",
    "5: mov cl, [rsi]; mov [rdi], cl; inc rsi; inc rdi; dec edx; jnz 5b",
    "6: ret",
    "ptrpress_routine ptrpress_access_failed",
    "xor eax, eax; xor edx, edx; ret",
    ".cfi_endproc",
);

unsafe extern "C" {
    fn ptrpress_load(address: u64) -> Loaded;
    fn ptrpress_store(address: u64, value: u64, size: usize) -> bool;
    /// `len` is not 0.
    fn ptrpress_zero(address: u64, len: usize) -> bool;
    fn ptrpress_copy(to: u64, from: u64, len: usize) -> bool;
    fn ptrpress_access_failed();
}

/// Where to go on from a fault at `instruction`, if that is in one of the routines above.
pub fn recovery_for(instruction: u64) -> Option<u64> {
    let failed = ptrpress_access_failed as *const () as u64;
    (ptrpress_load as *const () as u64..failed)
        .contains(&instruction)
        .then_some(failed)
}

/// An access that the program may not make either.
#[derive(Debug)]
pub struct BadAddress {
    address: u64,
    len: usize,
    writes: bool,
}

impl BadAddress {
    /// Faults as the access would have.
    pub fn raise(&self) {
        for byte in (self.address..)
            .take(self.len)
            .map(|address| address as *mut u8)
        {
            // SAFETY: changes nothing; the fault is what is wanted.
            unsafe {
                byte.read_volatile();
                if self.writes {
                    std::arch::asm!("lock or byte ptr [{}], 0", in(reg) byte, options(nostack));
                }
            }
        }
    }
}

enum Stopped {
    Fault,
    /// The layout has to change first.
    Misfit {
        offset: usize,
        len: usize,
        value: u64,
    },
    Demand {
        offset: usize,
        len: usize,
        demand: Demand,
    },
}

fn succeeded(ok: bool) -> Result<(), Stopped> {
    ok.then_some(()).ok_or(Stopped::Fault)
}

/// A part of an access that lies in one object of a compressed pool.
#[derive(Clone, Copy)]
struct Part {
    generation: &'static Generation,
    record: u64,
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

    fn load(self, field: &Field) -> Result<u64, Stopped> {
        // SAFETY: reading cannot do harm, and a fault is caught.
        let Loaded { value, ok } =
            unsafe { ptrpress_load(self.record + u64::from(field.record_offset)) };
        succeeded(ok).map(|()| codec::decode(field, value))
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

    fn read(self, bytes: &mut [u8]) -> Result<(), Stopped> {
        self.check_single()?;
        let mut words = [0u64; CHUNK / 8 + 1];
        let mut touched = false;
        for field in self.fields() {
            let value = if field.bytes() == 0 && touched {
                field.constant()
            } else {
                self.load(field)?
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
            let Some(code) = codec::encode(field, value & low_bytes(field.size.into())) else {
                return false;
            };
            if field.bytes() > 0 {
                let place = self.record + u64::from(field.record_offset);
                // SAFETY: bytes of this record, and a fault is caught.
                touched = unsafe { ptrpress_store(place, code, field.bytes()) };
                if !touched {
                    break;
                }
            }
        }
        touched
    }

    /// Stores the bytes whose bit is set in `mask`.
    #[inline(always)]
    fn write(self, bytes: &[u8], mask: u64) -> Result<(), Stopped> {
        let whole = mask == !0 && (self.offset | self.len).is_multiple_of(8);
        if whole && !THREADED.load(Relaxed) && self.write_words(bytes.as_chunks().0) {
            return Ok(());
        }
        self.write_fields(bytes, mask)
    }

    /// Checks every field before it stores any.
    #[inline(never)]
    fn write_fields(self, bytes: &[u8], mask: u64) -> Result<(), Stopped> {
        self.check_single()?;
        // Each is a value, its offset in the record and its size. None is smaller than a byte.
        let mut stores = [MaybeUninit::<(u64, u16, u8)>::uninit(); CHUNK];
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
            let code = codec::encode(field, whole).ok_or(Stopped::Misfit {
                offset: start,
                len,
                value,
            })?;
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
                succeeded(ptrpress_store(
                    self.record + u64::from(offset),
                    value,
                    size.into(),
                ))?;
            }
        }
        if count == 0 {
            // The constants that were matched may be a retired generation's.
            self.load(&self.generation.layout.fields()[0])?;
        }
        Ok(())
    }
}

/// Runs `step` until it gets through, changing the layout or waiting for a switch as needed.
#[inline(always)]
fn persist<T>(
    access: BadAddress,
    mut step: impl FnMut(Option<Handle>) -> Result<T, Stopped>,
) -> Result<T, BadAddress> {
    let pool = super::containing(access.address);
    loop {
        let epoch = EPOCH.load(SeqCst);
        let stopped = match step(pool) {
            Ok(done) => return Ok(done),
            Err(stopped) => stopped,
        };
        let resolved = engine::locked(|engine| {
            match (pool, stopped) {
                _ if EPOCH.load(SeqCst) != epoch => {}
                (Some(pool), Stopped::Misfit { offset, len, value }) => {
                    engine.admit(pool.id, offset, len, value)
                }
                (
                    Some(pool),
                    Stopped::Demand {
                        offset,
                        len,
                        demand,
                    },
                ) => engine.meet(pool.id, offset, len, demand),
                _ => return false,
            }
            true
        });
        if !resolved {
            return Err(access);
        }
    }
}

/// How many of `len` bytes from `address` are alike, and their object if that is compressed.
#[inline(always)]
fn first_part(
    pool: Option<Handle>,
    address: u64,
    len: usize,
) -> Result<(usize, Option<Part>), Stopped> {
    let Some((pool, generation)) = pool.and_then(|pool| Some((pool, pool.generation()?))) else {
        return Ok((len, None));
    };
    let (index, offset) = pool.locate(address).ok_or(Stopped::Fault)?;
    let len = len.min(pool.stride() - offset).min(if len > CHUNK {
        CHUNK - offset % 8
    } else {
        CHUNK
    });
    Ok((
        len,
        Some(Part {
            generation,
            record: generation.record(index),
            offset,
            len,
        }),
    ))
}

pub fn read(mut address: u64, mut bytes: &mut [u8]) -> Result<(), BadAddress> {
    while !bytes.is_empty() {
        let len = persist(
            BadAddress {
                address,
                len: bytes.len(),
                writes: false,
            },
            |pool| match first_part(pool, address, bytes.len())? {
                (len, Some(part)) => part.read(&mut bytes[..len]).map(|()| len),
                (len, None) => {
                    // SAFETY: writes only `bytes`.
                    succeeded(unsafe { ptrpress_copy(bytes.as_mut_ptr() as u64, address, len) })
                        .map(|()| len)
                }
            },
        )?;
        (address, bytes) = (address + len as u64, &mut bytes[len..]);
    }
    Ok(())
}

/// Like [`read`], but with zeros for what lies before a pool's first object or after its last,
/// which libc's string routines read and ignore.
pub fn read_around(address: u64, bytes: &mut [u8]) {
    if read(address, bytes).is_err() {
        for (address, byte) in (address..).zip(bytes) {
            let inside =
                super::containing(address).is_some_and(|pool| pool.locate(address).is_some());
            if !inside || read(address, std::slice::from_mut(byte)).is_err() {
                *byte = 0;
            }
        }
    }
}

/// # Safety
/// The program must be writing these bytes itself.
pub unsafe fn write(address: u64, bytes: &[u8]) -> Result<(), BadAddress> {
    // SAFETY: the caller's.
    unsafe { write_masked(address, bytes, None) }
}

/// A `mask` has a bit for each byte that is to be stored.
///
/// # Safety
/// As for [`write`].
pub unsafe fn write_masked(
    mut address: u64,
    mut bytes: &[u8],
    mut mask: Option<u64>,
) -> Result<(), BadAddress> {
    while !bytes.is_empty() && mask != Some(0) {
        let len = persist(
            BadAddress {
                address,
                len: bytes.len(),
                writes: true,
            },
            |pool| match (first_part(pool, address, bytes.len())?, mask) {
                ((len, Some(part)), _) => {
                    part.write(&bytes[..len], mask.unwrap_or(!0)).map(|()| len)
                }
                ((len, None), None) => {
                    // SAFETY: the caller's.
                    succeeded(unsafe { ptrpress_copy(address, bytes.as_ptr() as u64, len) })
                        .map(|()| len)
                }
                // SAFETY: the caller's.
                (_, Some(mask)) => succeeded(
                    mask & 1 == 0 || unsafe { ptrpress_store(address, bytes[0].into(), 1) },
                )
                .map(|()| 1),
            },
        )?;
        (address, bytes) = (address + len as u64, &bytes[len..]);
        mask = mask.map(|mask| mask.checked_shr(len as u32).unwrap_or(0));
    }
    Ok(())
}

/// Reads a value of the program's.
///
/// # Safety
/// Any bytes must make a valid `T`.
pub unsafe fn read_value<T>(address: u64) -> Result<T, BadAddress> {
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: the bytes of `value`, which are initialised.
    read(address, unsafe {
        std::slice::from_raw_parts_mut(value.as_mut_ptr().cast(), size_of::<T>())
    })?;
    // SAFETY: the caller's.
    Ok(unsafe { value.assume_init() })
}

pub fn read_word(address: u64) -> Option<u64> {
    // SAFETY: any bytes make a word.
    unsafe { read_value(address) }.ok()
}

impl Handle {
    /// Clears the new object at `address`.
    #[inline]
    pub fn zero(self, address: u64) {
        let range = match self.generation() {
            None => Some((address, self.object_bytes())),
            Some(generation) => self
                .index_of(address)
                .filter(|_| generation.keeps_zero)
                .map(|index| (generation.record(index), generation.layout.record_bytes())),
        };
        // SAFETY: the object is the caller's, and a fault is caught.
        if !range.is_some_and(|(start, len)| unsafe { ptrpress_zero(start, len) }) {
            // SAFETY: as above.
            let _ = unsafe {
                write(
                    address,
                    &[0; analysis::layout::MAX_OBJECT_BYTES][..self.object_bytes()],
                )
            };
        }
    }

    pub fn count_slow_access(self) {
        let count = self.slow_accesses() + 1;
        self.pool.slow_accesses.store(count, Relaxed);
        if count.is_multiple_of(GOVERN_EVERY) {
            engine::locked(|engine| engine.govern(self.id));
        }
    }
}

/// Copies between two blocks that do not overlap.
///
/// # Safety
/// As for [`write`].
pub unsafe fn copy(to: u64, from: u64, len: usize) -> Result<(), BadAddress> {
    let is_wide =
        |address| super::containing(address).is_none_or(|pool| pool.generation().is_none());
    // SAFETY: the caller's, and a fault is caught.
    if is_wide(to) && is_wide(from) && unsafe { ptrpress_copy(to, from, len) } {
        return Ok(());
    }
    let mut done = 0;
    while done < len {
        // Ends on a word of the target, so that no field is written in two halves.
        let (to, from) = (to + done as u64, from + done as u64);
        let chunk = &mut [0; CHUNK][..(len - done).min(CHUNK - (to % 8) as usize)];
        read(from, chunk)?;
        // SAFETY: the caller's.
        unsafe { write(to, chunk) }?;
        done += chunk.len();
    }
    Ok(())
}
