//! The allocator that the program would have had: glibc's, or one that its user preloads.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicPtr};

use crate::host::symbols::lookup;
use crate::policy::memory::WORTH_MOVING;

pub(super) static IS_GLIBC: AtomicBool = AtomicBool::new(false);
/// Another `calloc` comes before ours, so the loader's calls cannot be told from the program's.
pub static IS_WRAPPED: AtomicBool = AtomicBool::new(false);
/// What glibc has handed out, and its extremes since the last trim and the last sweep. Counts may
/// be lost in a race, which only moves those.
static LIVE: AtomicI64 = AtomicI64::new(0);
static HIGHEST: AtomicI64 = AtomicI64::new(0);
static LOWEST: AtomicI64 = AtomicI64::new(0);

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

fn count(block: *mut c_void, sign: i64) -> *mut c_void {
    if IS_GLIBC.load(Relaxed) {
        // SAFETY: callers pass null or a block of glibc's.
        let live = LIVE.load(Relaxed) + sign * unsafe { usable_size(block) } as i64;
        LIVE.store(live, Relaxed);
        HIGHEST.store(live.max(HIGHEST.load(Relaxed)), Relaxed);
        LOWEST.store(live.min(LOWEST.load(Relaxed)), Relaxed);
    }
    block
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
    next!(MALLOC_TRIM(pad: usize) -> c_int)
}

pub fn mallinfo2() -> libc::mallinfo2 {
    next!(MALLINFO2() -> libc::mallinfo2)
}

pub fn introduce_thread() {
    // Too large for glibc's cache, where it would count as in use.
    let size = 2048;
    let block = next!(MALLOC(size: usize) -> *mut c_void);
    next!(FREE(block: *mut c_void) -> ());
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
    count(next!(MALLOC(size: usize) -> *mut c_void), 1)
}

pub fn calloc(items: usize, size: usize) -> *mut c_void {
    count(next!(CALLOC(items: usize, size: usize) -> *mut c_void), 1)
}

pub fn memalign(alignment: usize, size: usize) -> *mut c_void {
    count(
        next!(MEMALIGN(alignment: usize, size: usize) -> *mut c_void),
        1,
    )
}

pub fn aligned_alloc(alignment: usize, size: usize) -> *mut c_void {
    count(
        next!(ALIGNED_ALLOC(alignment: usize, size: usize) -> *mut c_void),
        1,
    )
}

pub fn posix_memalign(alignment: usize, size: usize) -> (*mut c_void, c_int) {
    let mut block = std::ptr::null_mut();
    let result = &mut block;
    let error =
        next!(POSIX_MEMALIGN(result: &mut *mut c_void, alignment: usize, size: usize) -> c_int);
    (count(block, 1), error)
}

/// # Safety
/// `block` must come from this allocator.
pub unsafe fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
    count(block, -1);
    count(
        next!(REALLOC(block: *mut c_void, size: usize) -> *mut c_void),
        1,
    )
}

/// # Safety
/// `block` must be null or come from this allocator.
#[inline(never)]
pub unsafe extern "C" fn free(block: *mut c_void) {
    if !block.is_null() {
        count(block, -1);
        next!(FREE(block: *mut c_void) -> ());
    }
}

/// # Safety
/// As for [`free`].
pub unsafe fn usable_size(block: *mut c_void) -> usize {
    next!(MALLOC_USABLE_SIZE(block: *mut c_void) -> usize)
}
