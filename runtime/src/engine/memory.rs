//! Reads and writes the program's memory, and takes the lock only where a layout has to change.

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::SeqCst;

use analysis::layout::MAX_OBJECT_BYTES;

use super::locked;
use crate::os::guarded;

use crate::store::access::{self, CHUNK, Stopped};
use crate::store::{self, EPOCH, Handle, Wide};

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

/// Runs `step` until it gets through, changing the layout or waiting for a switch as needed.
#[inline(always)]
fn persist(
    access: BadAddress,
    mut step: impl FnMut() -> Result<usize, Stopped>,
) -> Result<usize, BadAddress> {
    loop {
        let epoch = EPOCH.load(SeqCst);
        let stopped = match step() {
            Ok(done) => return Ok(done),
            Err(stopped) => stopped,
        };
        let resolved = locked(|engine| {
            match (store::containing(access.address), stopped) {
                _ if EPOCH.load(SeqCst) != epoch => {}
                (Some(pool), Stopped::Misfit { offset, len, value }) => {
                    engine.admit(pool, offset, len, value)
                }
                (
                    Some(pool),
                    Stopped::Demand {
                        offset,
                        len,
                        demand,
                    },
                ) => engine.meet(pool, offset, len, demand),
                _ => return false,
            }
            true
        });
        if !resolved {
            return Err(access);
        }
    }
}

pub fn read(mut address: u64, mut bytes: &mut [u8]) -> Result<(), BadAddress> {
    while !bytes.is_empty() {
        let bad = BadAddress {
            address,
            len: bytes.len(),
            writes: false,
        };
        let len = persist(bad, || access::read_some(address, bytes))?;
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
                store::containing(address).is_some_and(|pool| pool.locate(address).is_some());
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
        let bad = BadAddress {
            address,
            len: bytes.len(),
            writes: true,
        };
        // SAFETY: the caller's.
        let len = persist(bad, || unsafe { access::write_some(address, bytes, mask) })?;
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

/// # Safety
/// The object must be the caller's.
#[inline]
pub unsafe fn zero(pool: Handle, object: Wide) {
    // SAFETY: the caller's.
    unsafe {
        if !pool.zero(object) {
            _ = write(object.0, &[0; MAX_OBJECT_BYTES][..pool.object_bytes()]);
        }
    }
}

/// Copies between two blocks that do not overlap.
///
/// # Safety
/// As for [`write`].
pub unsafe fn copy(to: u64, from: u64, len: usize) -> Result<(), BadAddress> {
    let is_wide =
        |address| store::containing(address).is_none_or(|pool| pool.generation().is_none());
    // SAFETY: the caller's, and a fault is caught.
    if is_wide(to) && is_wide(from) && unsafe { guarded::copy(to, from, len) } {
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
