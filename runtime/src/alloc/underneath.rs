//! The allocator that the program would have had: glibc's, or one that it links or its user preloads.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicPtr};

use crate::host::symbols::lookup;
use crate::host::thread;
use crate::os::phase::SEALED;
use crate::policy::blocks::{longest_interval, sampling_interval};
use crate::policy::memory::{COUNTED_AT_ONCE, WORTH_MOVING};

pub(super) static IS_GLIBC: AtomicBool = AtomicBool::new(false);
/// Another `calloc` comes before ours, so the loader's calls cannot be told from the program's.
pub static IS_WRAPPED: AtomicBool = AtomicBool::new(false);
/// What glibc has handed out, and its extremes since the last trim, the last sweep and the start.
/// An extreme may be lost in a race, which only moves those.
static LIVE: AtomicI64 = AtomicI64::new(0);
static HIGHEST: AtomicI64 = AtomicI64::new(0);
static LOWEST: AtomicI64 = AtomicI64::new(0);
static PEAK: AtomicI64 = AtomicI64::new(0);
/// How much it has handed out when the next block is noted.
static NEXT_NOTE: AtomicI64 = AtomicI64::new(0);
/// A block at the top of glibc's heap, which keeps the free memory below it from going back to the kernel.
static STOPPER: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
/// What glibc had handed out when that was placed.
static STOPPED_AT: AtomicI64 = AtomicI64::new(0);

/// Too large for glibc's cache, where a block would count as in use.
const UNCACHED_BYTES: usize = 2048;

/// The next definitions of the malloc family.
pub(super) mod next {
    use super::*;

    macro_rules! functions {
        ($($function:ident = $name:literal),*) => {
            $(pub static $function: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());)*

            /// All at once, because a later `dlsym` would clear the program's `dlerror`.
            #[cold]
            pub fn resolve() {
                $($function.store(lookup($name), Relaxed);)*
            }
        };
    }

    functions!(
        MALLOC = c"malloc",
        CALLOC = c"calloc",
        REALLOC = c"realloc",
        FREE = c"free",
        MEMALIGN = c"memalign",
        ALIGNED_ALLOC = c"aligned_alloc",
        POSIX_MEMALIGN = c"posix_memalign",
        MALLOC_USABLE_SIZE = c"malloc_usable_size",
        MALLOC_TRIM = c"malloc_trim",
        MALLINFO = c"mallinfo",
        MALLINFO2 = c"mallinfo2"
    );

    /// C23's, which stay null unless the allocator has them.
    pub static FREE_SIZED: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    pub static FREE_ALIGNED_SIZED: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
}

/// Calls the next definition of a function of the malloc family.
macro_rules! next {
    ($name:ident ($($argument:ident: $type:ty),*) -> $result:ty) => {{
        if next::$name.load(Relaxed).is_null() {
            next::resolve();
        }
        // SAFETY: libc defines the function, with this signature.
        let function = unsafe { std::mem::transmute::<*mut c_void, extern "C" fn($($type),*) -> $result>(next::$name.load(Relaxed)) };
        function($($argument),*)
    }};
}

pub fn is_glibc() -> bool {
    IS_GLIBC.load(Relaxed)
}

/// What glibc has set aside for `block`, or 0 under another allocator.
#[inline(always)]
fn bytes_of(block: *mut c_void) -> i64 {
    if !IS_GLIBC.load(Relaxed) || block.is_null() {
        return 0;
    }
    // SAFETY: callers pass a block of glibc's, which has its size, and three flags, in the word before it.
    unsafe { block.cast::<i64>().sub(1).read() & !7 }
}

/// The addresses of a block of glibc's that has a mapping to itself.
pub fn mapping_of(block: *mut c_void) -> Option<Range<u64>> {
    const IS_MMAPPED: u64 = 2;
    const HEADER_BYTES: u64 = 16;
    let bytes = Some(bytes_of(block) as u64).filter(|&it| it > 0)?;
    // SAFETY: as in `bytes_of`.
    let flags = unsafe { block.cast::<u64>().sub(1).read() };
    (flags & IS_MMAPPED != 0).then(|| block as u64..block as u64 + bytes - HEADER_BYTES)
}

#[inline(always)]
fn counted(block: *mut c_void) -> *mut c_void {
    count(bytes_of(block));
    block
}

#[inline(always)]
fn count(mut bytes: i64) {
    if let Some(thread) = thread::existing() {
        bytes += thread.uncounted_bytes.take();
        if bytes.abs() < COUNTED_AT_ONCE {
            return thread.uncounted_bytes.set(bytes);
        }
    }
    publish(bytes);
}

#[inline(never)]
fn publish(bytes: i64) {
    let live = LIVE.fetch_add(bytes, Relaxed) + bytes;
    PEAK.store(live.max(PEAK.load(Relaxed)), Relaxed);
    HIGHEST.store(live.max(HIGHEST.load(Relaxed)), Relaxed);
    LOWEST.store(live.min(LOWEST.load(Relaxed)), Relaxed);
    let latest = live.saturating_add_unsigned(longest_interval(live.max(0) as u64));
    NEXT_NOTE.store(latest.min(NEXT_NOTE.load(Relaxed)), Relaxed);
    if live < STOPPED_AT.load(Relaxed) - WORTH_MOVING {
        remove_stopper();
    }
}

/// If the latest block is one to note, the growth that it stands for, and whether that has made a new peak.
#[inline(always)]
pub fn take_growth() -> Option<(u64, bool)> {
    let live = Some(LIVE.load(Relaxed)).filter(|&live| live > NEXT_NOTE.load(Relaxed))?;
    let interval = sampling_interval(live.max(0) as u64);
    NEXT_NOTE.store(live.saturating_add_unsigned(interval), Relaxed);
    Some((interval, live >= PEAK.load(Relaxed)))
}

/// The most that glibc has had handed out, or 0 for another allocator. `mallinfo2` would miss what has
/// been freed, and cannot be called when a signal handler exits from inside `malloc`.
pub fn peak_bytes() -> u64 {
    PEAK.load(Relaxed) as u64
}

/// Whether the pools should give back their empty pages before this takes `size` more.
pub fn is_growing(size: usize) -> bool {
    let growth = (LIVE.load(Relaxed) - LOWEST.load(Relaxed)).saturating_add_unsigned(size as u64);
    let is_growing = growth >= WORTH_MOVING || !IS_GLIBC.load(Relaxed);
    if is_growing {
        LOWEST.store(LIVE.load(Relaxed), Relaxed);
    }
    is_growing
}

/// Makes glibc give back its empty pages before a pool takes new ones.
pub fn trim_if_due() {
    if HIGHEST.load(Relaxed) - LIVE.load(Relaxed) >= WORTH_MOVING {
        HIGHEST.store(LIVE.load(Relaxed), Relaxed);
        trim(0);
    }
}

pub fn trim(pad: usize) -> c_int {
    remove_stopper();
    next!(MALLOC_TRIM(pad: usize) -> c_int)
}

pub fn mallinfo() -> libc::mallinfo {
    next!(MALLINFO() -> libc::mallinfo)
}

pub fn mallinfo2() -> libc::mallinfo2 {
    next!(MALLINFO2() -> libc::mallinfo2)
}

pub fn introduce_thread() {
    uncounted_free(uncounted_malloc(UNCACHED_BYTES));
}

fn uncounted_malloc(size: usize) -> *mut c_void {
    next!(MALLOC(size: usize) -> *mut c_void)
}

#[inline(always)]
fn uncounted_free(block: *mut c_void) {
    next!(FREE(block: *mut c_void) -> ());
}

/// Makes glibc's heap reach `end`, which is at most a huge page away, with free memory. Says whether it does.
pub fn stretch_heap_to(end: u64) -> bool {
    /// Just below the least size that glibc gives a mapping of its own, unless it is told otherwise.
    const STEP_BYTES: usize = 120 << 10;
    let (mut steps, mut stopper) = ([std::ptr::null_mut(); 24], std::ptr::null_mut());
    for step in &mut steps {
        *step = uncounted_malloc(STEP_BYTES);
        if step.is_null() || mapping_of(*step).is_some() {
            break;
        }
        if *step as u64 >= end {
            let (block, size) = (std::mem::take(step), UNCACHED_BYTES);
            stopper = next!(REALLOC(block: *mut c_void, size: usize) -> *mut c_void);
            break;
        }
    }
    STOPPED_AT.store(LIVE.load(Relaxed), Relaxed);
    uncounted_free(STOPPER.swap(stopper, Relaxed));
    steps.into_iter().for_each(uncounted_free);
    !stopper.is_null()
}

fn remove_stopper() {
    // glibc would call `brk`, where natively it might not have.
    if !STOPPER.load(Relaxed).is_null() && !SEALED.load(Relaxed) {
        uncounted_free(STOPPER.swap(std::ptr::null_mut(), Relaxed));
    }
}

pub fn free_sized() -> Option<unsafe extern "C" fn(*mut c_void, usize)> {
    // SAFETY: null, or the function of that name.
    unsafe { std::mem::transmute(next::FREE_SIZED.load(Relaxed)) }
}

pub fn free_aligned_sized() -> Option<unsafe extern "C" fn(*mut c_void, usize, usize)> {
    // SAFETY: null, or the function of that name.
    unsafe { std::mem::transmute(next::FREE_ALIGNED_SIZED.load(Relaxed)) }
}

pub fn malloc(size: usize) -> *mut c_void {
    counted(uncounted_malloc(size))
}

pub fn calloc(items: usize, size: usize) -> *mut c_void {
    counted(next!(CALLOC(items: usize, size: usize) -> *mut c_void))
}

pub fn memalign(alignment: usize, size: usize) -> *mut c_void {
    counted(next!(MEMALIGN(alignment: usize, size: usize) -> *mut c_void))
}

pub fn aligned_alloc(alignment: usize, size: usize) -> *mut c_void {
    counted(next!(ALIGNED_ALLOC(alignment: usize, size: usize) -> *mut c_void))
}

pub fn posix_memalign(alignment: usize, size: usize) -> (*mut c_void, c_int) {
    let mut block = std::ptr::null_mut();
    let result = &mut block;
    let error =
        next!(POSIX_MEMALIGN(result: &mut *mut c_void, alignment: usize, size: usize) -> c_int);
    (counted(block), error)
}

/// # Safety
/// `block` must come from this allocator.
#[inline(always)]
pub unsafe fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
    // glibc reads the header after the block only once it has the block's own. For a block that grows a
    // little it lies near the new end, so the two cache misses can overlap.
    // SAFETY: a prefetch accesses nothing.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(block.wrapping_byte_add(size).cast()) };
    let before = bytes_of(block);
    let resized = next!(REALLOC(block: *mut c_void, size: usize) -> *mut c_void);
    // A refusal leaves the block as it was.
    if !resized.is_null() || size == 0 {
        count(bytes_of(resized) - before);
    }
    resized
}

/// # Safety
/// `block` must be null or come from this allocator.
#[inline(never)]
pub unsafe extern "C" fn free(block: *mut c_void) {
    if !block.is_null() {
        count(-bytes_of(block));
        uncounted_free(block);
    }
}

/// # Safety
/// As for [`free`].
pub unsafe fn usable_size(block: *mut c_void) -> usize {
    next!(MALLOC_USABLE_SIZE(block: *mut c_void) -> usize)
}
