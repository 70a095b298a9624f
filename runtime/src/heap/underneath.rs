//! The allocator that the program would have had: glibc's, or one that its user preloads.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicPtr};

use goblin::elf::dynamic::{DT_NULL, DT_STRTAB, DT_SYMTAB};

use crate::engine::{self, Engine};
use crate::{pool, sys};

/// How far glibc's heap moves before memory is passed between it and the pools.
const WORTH_MOVING: i64 = 2 << 20;

static IS_GLIBC: AtomicBool = AtomicBool::new(false);
/// What glibc has handed out, and its extremes since the last trim and the last sweep. Counts may
/// be lost in a race, which only moves those.
static LIVE: AtomicI64 = AtomicI64::new(0);
static HIGHEST: AtomicI64 = AtomicI64::new(0);
static LOWEST: AtomicI64 = AtomicI64::new(0);

fn lookup(name: &CStr) -> *mut c_void {
    // SAFETY: `name` is terminated. A lookup that succeeds does not allocate.
    unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }
}

/// Calls the next definition of a function of the malloc family.
macro_rules! next {
    ($name:literal ($($argument:ident: $type:ty),*) -> $result:ty) => {{
        static FUNCTION: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
        if FUNCTION.load(Relaxed).is_null() {
            FUNCTION.store(lookup($name), Relaxed);
        }
        // SAFETY: libc defines the function, with this signature.
        let function = unsafe { std::mem::transmute::<*mut c_void, extern "C" fn($($type),*) -> $result>(FUNCTION.load(Relaxed)) };
        function($($argument),*)
    }};
}

fn count(block: *mut c_void, sign: i64) {
    if IS_GLIBC.load(Relaxed) {
        // SAFETY: callers pass null or a block of glibc's.
        let live = LIVE.load(Relaxed) + sign * unsafe { usable_size(block) } as i64;
        LIVE.store(live, Relaxed);
        HIGHEST.store(live.max(HIGHEST.load(Relaxed)), Relaxed);
        LOWEST.store(live.min(LOWEST.load(Relaxed)), Relaxed);
    }
}

/// Makes the pools give back their empty pages before the allocator underneath takes new ones.
fn growing(size: usize, allocate: impl FnOnce() -> *mut c_void) -> *mut c_void {
    let growth = (LIVE.load(Relaxed) - LOWEST.load(Relaxed)).saturating_add_unsigned(size as u64);
    if pool::is_sweep_due()
        && (growth >= WORTH_MOVING || !IS_GLIBC.load(Relaxed))
        && engine::POOLING.load(Relaxed)
    {
        LOWEST.store(LIVE.load(Relaxed), Relaxed);
        engine::locked(Engine::sweep);
    }
    let block = allocate();
    count(block, 1);
    block
}

/// Makes glibc give back its empty pages before a pool takes new ones.
pub fn trim_if_due() {
    if HIGHEST.load(Relaxed) - LIVE.load(Relaxed) >= WORTH_MOVING {
        HIGHEST.store(LIVE.load(Relaxed), Relaxed);
        // SAFETY: only glibc's blocks are counted, so it is the allocator.
        unsafe { libc::malloc_trim(0) };
    }
}

pub fn malloc(size: usize) -> *mut c_void {
    growing(size, || next!(c"malloc"(size: usize) -> *mut c_void))
}

pub fn calloc(count: usize, size: usize) -> *mut c_void {
    growing(
        count.saturating_mul(size),
        || next!(c"calloc"(count: usize, size: usize) -> *mut c_void),
    )
}

pub fn memalign(alignment: usize, size: usize) -> *mut c_void {
    growing(
        size,
        || next!(c"memalign"(alignment: usize, size: usize) -> *mut c_void),
    )
}

pub fn aligned_alloc(alignment: usize, size: usize) -> *mut c_void {
    growing(
        size,
        || next!(c"aligned_alloc"(alignment: usize, size: usize) -> *mut c_void),
    )
}

pub fn posix_memalign(result: &mut *mut c_void, alignment: usize, size: usize) -> c_int {
    let mut error = 0;
    growing(size, || {
        error = next!(c"posix_memalign"(result: &mut *mut c_void, alignment: usize, size: usize) -> c_int);
        *result
    });
    error
}

/// # Safety
/// `block` must come from this allocator.
pub unsafe fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
    count(block, -1);
    growing(
        size,
        || next!(c"realloc"(block: *mut c_void, size: usize) -> *mut c_void),
    )
}

/// # Safety
/// `block` must be null or come from this allocator.
#[inline(never)]
pub unsafe extern "C" fn free(block: *mut c_void) {
    if !block.is_null() {
        count(block, -1);
        next!(c"free"(block: *mut c_void) -> ());
    }
}

/// # Safety
/// As for [`free`].
pub unsafe fn usable_size(block: *mut c_void) -> usize {
    next!(c"malloc_usable_size"(block: *mut c_void) -> usize)
}

/// The start of `struct link_map` in <link.h>.
#[repr(C)]
struct LinkMap {
    bias: u64,
    name: *const i8,
    dynamic: *const [u64; 2],
}

fn link_map_of(address: *mut c_void) -> Option<&'static LinkMap> {
    const RTLD_DL_LINKMAP: c_int = 2;
    let (mut info, mut map) = (std::mem::MaybeUninit::uninit(), std::ptr::null_mut());
    // SAFETY: both results are locals, and libraries that were loaded at the start stay loaded.
    unsafe {
        libc::dladdr1(address, info.as_mut_ptr(), &raw mut map, RTLD_DL_LINKMAP);
        map.cast::<LinkMap>().as_ref()
    }
}

/// Makes later lookups that go straight to libc, as with `RTLD_DEEPBIND` or `RTLD_NEXT`, find our
/// `free` and its like: libc's own cannot take a pool's objects.
pub fn claim_lookups() -> Option<()> {
    let libc = link_map_of(lookup(c"gnu_get_libc_version"))?;
    // Resolved first, or they would find the changed symbols.
    // SAFETY: these are no-ops, or a block that is freed at once.
    unsafe { free(realloc(malloc(usable_size(std::ptr::null_mut())), 1)) };
    if !std::ptr::eq(link_map_of(lookup(c"malloc"))?, libc) {
        return None;
    }
    IS_GLIBC.store(true, Relaxed);
    let ours = [
        super::free as *const (),
        super::malloc_usable_size as *const (),
        realloc_entry as *const (),
    ];
    let theirs =
        [c"free", c"malloc_usable_size", c"realloc"].map(|name| lookup(name) as u64 - libc.bias);
    // SAFETY: the dynamic section ends in DT_NULL, and the loader has relocated its addresses.
    let entry = |tag| {
        (0..)
            .map(|position| unsafe { *libc.dynamic.add(position) })
            .take_while(|entry| entry[0] != DT_NULL)
            .find(|entry| entry[0] == tag)
    };
    // GNU ld, which links glibc, puts the names right after the symbols.
    let (start, end) = (entry(DT_SYMTAB)?[1], entry(DT_STRTAB)?[1]);
    let pages = (
        sys::page_down(start),
        sys::page_up(end)
            .checked_sub(sys::page_down(start))
            .filter(|&len| len < 1 << 20)?,
    );
    // SAFETY: the table is in a read-only segment, and there are no other threads yet.
    unsafe {
        sys::protect(pages.0, pages.1, sys::READ_WRITE | libc::PROT_EXEC)?;
        for symbol in std::slice::from_raw_parts_mut(
            start as *mut libc::Elf64_Sym,
            (end - start) as usize / size_of::<libc::Elf64_Sym>(),
        ) {
            if let Some(position) = theirs.iter().position(|&value| value == symbol.st_value) {
                symbol.st_value = (ours[position] as u64).wrapping_sub(libc.bias);
            }
        }
        // Older linkers put the table in the same segment as the code.
        let has_code =
            (sys::page_down(libc.bias)..pages.0 + pages.1).contains(&first_code(libc.bias));
        sys::protect(
            pages.0,
            pages.1,
            if has_code {
                sys::READ_EXECUTE
            } else {
                libc::PROT_READ
            },
        )
    }
}

fn first_code(header: u64) -> u64 {
    // SAFETY: a loaded library has its ELF header at its bias.
    let segments = unsafe { crate::code::modules::segments_at(header) }.unwrap_or_default();
    segments
        .iter()
        .find(|segment| segment.p_flags & libc::PF_X != 0)
        .map_or(0, |segment| header + segment.p_vaddr)
}

#[unsafe(naked)]
extern "C" fn realloc_entry() {
    std::arch::naked_asm!(".cfi_startproc", "mov rdx, rsp", "mov rcx, rbp", "jmp {}", ".cfi_endproc", sym super::realloc)
}
