//! Reads and writes the program's memory, and takes the lock only where a layout has to change.

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::SeqCst;

use analysis::layout::MAX_OBJECT_BYTES;

use super::chunks::{self, Presence};
use super::locked;
use crate::os::guarded;
use crate::policy::ledger::LOCKED_SECONDS;
use crate::store::access::{self, Given, STEP_BYTES, Stopped};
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

/// Runs `step` until it gets through, bringing its chunk or changing the layout as needed.
#[inline(always)]
fn persist<T>(
    access: BadAddress,
    mut step: impl FnMut(Given) -> Result<T, Stopped>,
) -> Result<T, BadAddress> {
    let mut is_held = false;
    loop {
        let epoch = EPOCH.load(SeqCst);
        let outcome = match step(if is_held { Given::Held } else { Given::Nothing }) {
            Err(Stopped::Exception) => with_exceptions(access.address, &mut step),
            outcome => outcome,
        };
        match outcome {
            Ok(done) => return Ok(done),
            Err(stopped) => match mend(access.address, stopped, epoch, is_held) {
                Some(is_held_now) => is_held = is_held_now,
                None => return Err(access),
            },
        }
    }
}

/// A signal's handler could move the exceptions, so only the lock's holder may have them.
#[inline(never)]
fn with_exceptions<T>(
    address: u64,
    step: &mut dyn FnMut(Given) -> Result<T, Stopped>,
) -> Result<T, Stopped> {
    let pool = store::containing(address).ok_or(Stopped::Fault)?;
    locked(|engine| {
        let (index, _) = pool.locate(address).ok_or(Stopped::Fault)?;
        engine.count_exception(pool, LOCKED_SECONDS);
        // It could not take a fault.
        if chunks::bring_at(engine, pool, address) == Presence::Held || pool.generation().is_none()
        {
            return Err(Stopped::Fault);
        }
        step(Given::Exceptions(engine.store.exceptions_for(pool, index)))
    })
}

/// Whether the next attempt should take the chunk for held, or `None` if there is no point in one.
#[inline(never)]
fn mend(address: u64, stopped: Stopped, epoch: u64, was_held: bool) -> Option<bool> {
    let pool = store::containing(address)?;
    locked(|engine| {
        let has_changed = EPOCH.load(SeqCst) != epoch;
        match stopped {
            Stopped::Fault => match chunks::bring_at(engine, pool, address) {
                Presence::Held => (has_changed || !was_held).then_some(true),
                Presence::Brought => Some(false),
                Presence::Unchanged => (has_changed || was_held).then_some(false),
            },
            _ => Some(!has_changed && engine.make_way(pool, address, stopped)),
        }
    })
}

/// Where the kernel finds the futex at `address` for now.
pub fn place_of_futex(address: u64) -> Option<u64> {
    let (len, writes) = (4, false);
    let bad = BadAddress {
        address,
        len,
        writes,
    };
    persist(bad, |given| access::place_of_futex(address, given)).ok()
}

pub fn read(mut address: u64, mut bytes: &mut [u8]) -> Result<(), BadAddress> {
    while !bytes.is_empty() {
        let bad = BadAddress {
            address,
            len: bytes.len(),
            writes: false,
        };
        let len = persist(bad, |given| access::read_some(address, bytes, given))?;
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
        let len = persist(bad, |given| unsafe {
            access::write_some(address, bytes, mask, given)
        })?;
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
    let is_wide = |address| store::containing(address).is_none_or(Handle::is_wide);
    // SAFETY: the caller's, and a fault is caught.
    if is_wide(to) && is_wide(from) && unsafe { guarded::copy(to, from, len) } {
        return Ok(());
    }
    let mut done = 0;
    while done < len {
        // Ends on a word of the target, so that no field is written in two halves.
        let (to, from) = (to + done as u64, from + done as u64);
        let chunk = &mut [0; STEP_BYTES][..(len - done).min(STEP_BYTES - (to % 8) as usize)];
        read(from, chunk)?;
        // SAFETY: the caller's.
        unsafe { write(to, chunk) }?;
        done += chunk.len();
    }
    Ok(())
}
