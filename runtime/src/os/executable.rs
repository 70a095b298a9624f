//! Executable memory: finding room for ours, and writing to ours and the program's.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use emitter::descriptors::TABLE_ADDRESS;

use super::phase::THREADED;
use super::sys::{self, Errno};
use super::{bounds, ranges};

/// Room that is left above the program break for it to grow into. A break that is stuck below the
/// table has little anyway, and code near its program has nowhere else to go.
const BREAK_ROOM: u64 = 1 << 40;
const LOW_BREAK_ROOM: u64 = 256 << 20;
/// Below this, a mapping could hide a null dereference.
const LOWEST: u64 = 1 << 20;

/// Lets `write` change code in `range`. It stays executable, as other threads may be in it.
pub fn with_writable<T>(range: Range<u64>, write: impl FnOnce() -> T) -> Result<T, Errno> {
    let (start, len) = (
        sys::page_down(range.start),
        sys::page_up(range.end) - sys::page_down(range.start),
    );
    // SAFETY: both protections let the code run.
    unsafe {
        sys::protect(start, len, sys::READ_WRITE | libc::PROT_EXEC)?;
        let result = write();
        sys::protect(start, len, sys::READ_EXECUTE)?;
        Ok(result)
    }
}

/// Whether a policy forbids making code: PR_SET_MDWE, systemd's filter for it, or SELinux.
pub fn is_forbidden() -> bool {
    sys::map(sys::PAGE, libc::PROT_READ).is_ok_and(|page| {
        let is_allowed = with_writable(page..page + 1, || ()).is_ok();
        // SAFETY: the mapping has just been made.
        unsafe { sys::unmap(page, sys::PAGE) };
        !is_allowed
    })
}

/// # Safety
/// The room must be in one of our own mappings for code, and nothing may run there yet.
pub unsafe fn write_new(address: u64, code: &[u8]) -> Result<(), Errno> {
    // SAFETY: the caller's.
    with_writable(address..address + code.len() as u64, || unsafe {
        code.as_ptr()
            .copy_to_nonoverlapping(address as *mut u8, code.len())
    })
}

/// Makes every thread fetch its instructions afresh.
pub fn synchronise() {
    // SAFETY: it changes no memory.
    let membarrier =
        |command: libc::c_int| unsafe { sys::call(libc::SYS_membarrier, [command as u64]) };
    if THREADED.load(Relaxed) && membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE) < 0 {
        membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE);
        membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE);
    }
}

/// Maps code at `start`, unless that is taken or is where the stack or the break will grow.
pub fn map_code(start: u64, len: u64) -> Option<u64> {
    // SAFETY: reads the loader's copy of the auxiliary vector. These bytes are on the first stack.
    let stack = unsafe { libc::getauxval(libc::AT_RANDOM) };
    let stack_floor =
        stack.saturating_sub(sys::soft_limit(libc::RLIMIT_STACK).min(1 << 36) + (16 << 20));
    let program_break = bounds::program_break();
    let break_room = if program_break < TABLE_ADDRESS as u64 {
        LOW_BREAK_ROOM
    } else {
        BREAK_ROOM
    };
    let end = start.checked_add(len)?;
    let free = start >= LOWEST
        && end <= stack_floor
        && (end <= program_break || start >= program_break + break_room)
        && !ranges::is_ours(start..end);
    free.then(|| sys::map_at(start, len, sys::READ_EXECUTE).ok())?
}

/// Whether code at `from` can reach, with 32 bits, all that code at `to` can in its own module.
pub fn is_near(from: u64, to: u64) -> bool {
    from.abs_diff(to)
        < if from.max(to) < TABLE_ADDRESS as u64 {
            1 << 31
        } else {
            3 << 29
        }
}

pub fn map_code_near(address: u64, len: u64) -> Option<u64> {
    // A program that is not position-independent has only its break above it, so keep far from that.
    let top = if address < TABLE_ADDRESS as u64 {
        TABLE_ADDRESS as u64
    } else {
        sys::page_down(address)
    };
    let distances = (1..16)
        .map(|step| step * len)
        .chain((1..96).map(|step| step << 24));
    let below = distances
        .clone()
        .filter_map(|distance| top.checked_sub(distance));
    below
        .chain(distances.map(|distance| top + distance))
        .filter(|&start| is_near(start, address))
        .find_map(|start| map_code(start, len))
}
