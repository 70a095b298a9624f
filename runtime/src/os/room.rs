//! The room that a switch needs, and the runtime's own memory.
//!
//! Under a limit on address space, data or mappings, the program would use up what compression
//! saves, and no pool could be expanded again. So the runtime holds *ballast*: a mapping that is
//! never touched, as large as all that is saved and a little more. It counts against every such
//! limit, whenever that is set, and costs no memory. A switch releases it, and takes it back after.
//!
//! Only the holder of the engine's lock changes anything here.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::ranges::{BALLAST, OWN};
use super::sys::{self, PAGE, READ_WRITE};

/// Ballast grows by this much at a time.
const STEP: u64 = 1 << 20;
/// Ballast is cut into this many mappings, for `vm.max_map_count`.
const PIECES: u64 = 32;
const LAST_RESORT_BYTES: u64 = 1 << 20;

static HELD: AtomicU64 = AtomicU64::new(0);
static NEXT_OWN: AtomicU64 = AtomicU64::new(0);
static DISTURBED: AtomicBool = AtomicBool::new(false);
static LIMITED: AtomicBool = AtomicBool::new(false);
/// The program has called `mlockall`, which would give ballast memory.
pub static LOCKED: AtomicBool = AtomicBool::new(false);

/// What the runtime finishes its work in when the kernel has nothing left to give.
#[repr(align(4096))]
struct LastResort(UnsafeCell<[u8; LAST_RESORT_BYTES as usize]>);

// SAFETY: each part is handed out once, under the lock.
unsafe impl Sync for LastResort {}

static LAST_RESORT: LastResort = LastResort(UnsafeCell::new([0; _]));
static LAST_RESORT_USED: AtomicU64 = AtomicU64::new(0);

pub fn held() -> u64 {
    HELD.load(Relaxed)
}

/// Makes the ballast at least this large, and says whether the kernel agreed.
pub fn hold(bytes: u64) -> bool {
    let (held, wanted) = (held(), bytes.next_multiple_of(STEP));
    if wanted <= held {
        return true;
    }
    let (start, len, locked) = (BALLAST.start + held, wanted - held, LOCKED.load(Relaxed));
    let protection = if locked { libc::PROT_NONE } else { READ_WRITE };
    if start + len > BALLAST.end || sys::map_at(start, len, protection).is_err() {
        return false;
    }
    // SAFETY: nothing uses ballast.
    let protect = |start, len, protection| unsafe { sys::protect(start, len, protection) }.is_ok();
    let unlock = || sys::unlock(start..start + len).is_ok();
    let cut = |piece: u64| protect(start + piece * PAGE, PAGE, libc::PROT_NONE);
    let is_whole = (!locked || unlock() && protect(start, len, READ_WRITE))
        && (held > 0 || (0..PIECES).step_by(2).all(cut));
    if is_whole {
        HELD.store(wanted, Relaxed);
    } else {
        // SAFETY: as above.
        unsafe { sys::unmap(start, len) };
    }
    if held == 0 {
        LIMITED.store(has_limit(), Relaxed);
    }
    is_whole
}

pub fn has_limit() -> bool {
    [libc::RLIMIT_AS, libc::RLIMIT_DATA]
        .into_iter()
        .any(|it| sys::soft_limit(it) != libc::RLIM_INFINITY)
}

pub fn release() {
    DISTURBED.store(true, Relaxed);
    if let held @ 1.. = HELD.swap(0, Relaxed) {
        // SAFETY: nothing uses ballast.
        unsafe { sys::unmap(BALLAST.start, held) };
    }
}

/// For work that changes how much ballast is needed, and under a limit needs its room meanwhile.
pub fn lend() {
    DISTURBED.store(true, Relaxed);
    if is_limited() {
        release();
    }
}

/// Whether ballast has been released since the last time that this was asked.
pub fn was_disturbed() -> bool {
    DISTURBED.load(Relaxed) && DISTURBED.swap(false, Relaxed)
}

/// Whether another thread's `mmap` could take the room that a switch has just released.
pub fn is_limited() -> bool {
    LIMITED.load(Relaxed)
}

pub fn is_exhausted() -> bool {
    LAST_RESORT_USED.load(Relaxed) > 0
}

/// Whether the program could map this much more, and then cut it in three.
pub fn has(bytes: u64) -> bool {
    let len = bytes.max(3 * PAGE);
    // SAFETY: the mapping has just been made.
    sys::map(len, READ_WRITE).is_ok_and(|start| unsafe {
        let is_cut = sys::protect(start + PAGE, PAGE, libc::PROT_NONE).is_ok();
        sys::unmap(start, len);
        is_cut
    })
}

/// Where the runtime's own mappings have been made so far.
pub fn own_range() -> std::ops::Range<u64> {
    OWN.start..OWN.end.min(OWN.start + NEXT_OWN.load(Relaxed))
}

/// Zeros for the runtime's own use. They come out of the ballast if they must.
pub fn map(len: u64) -> u64 {
    let len = sys::page_up(len);
    let attempt = || {
        let offset = NEXT_OWN.fetch_add(len, Relaxed) % (OWN.end - OWN.start);
        sys::map_at(OWN.start + offset, len, READ_WRITE).or_else(|_| sys::map(len, READ_WRITE))
    };
    attempt().unwrap_or_else(|_| {
        release();
        attempt().unwrap_or_else(|_| {
            let offset = LAST_RESORT_USED.fetch_add(len, Relaxed);
            if offset + len > LAST_RESORT_BYTES {
                sys::die("out of memory");
            }
            sys::address_of(LAST_RESORT.0.get()) + offset
        })
    })
}
