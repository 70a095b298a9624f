//! The allocator that the program would have had: glibc's, or one that its user preloads.

use std::ffi::{CStr, c_int, c_void};
use std::iter::successors;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicPtr};

use goblin::elf::dynamic::{DT_NULL, DT_STRSZ, DT_STRTAB, DT_SYMTAB};

use crate::code::modules;
use crate::engine::{self, Engine};
use crate::{pool, sys};

/// How far glibc's heap moves before memory is passed between it and the pools.
const WORTH_MOVING: i64 = 2 << 20;

static IS_GLIBC: AtomicBool = AtomicBool::new(false);
/// Another `calloc` comes before ours, so the loader's calls cannot be told from the program's.
pub static IS_WRAPPED: AtomicBool = AtomicBool::new(false);
/// What glibc has handed out, and its extremes since the last trim and the last sweep. Counts may
/// be lost in a race, which only moves those.
static LIVE: AtomicI64 = AtomicI64::new(0);
static HIGHEST: AtomicI64 = AtomicI64::new(0);
static LOWEST: AtomicI64 = AtomicI64::new(0);

fn lookup(name: &CStr) -> *mut c_void {
    // SAFETY: `name` is terminated. A lookup that succeeds does not allocate.
    unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }
}

/// The next definitions of the malloc family.
mod next {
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
        MALLOC_USABLE_SIZE = c"malloc_usable_size"
    );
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
    growing(size, || next!(MALLOC(size: usize) -> *mut c_void))
}

pub fn calloc(count: usize, size: usize) -> *mut c_void {
    growing(
        count.saturating_mul(size),
        || next!(CALLOC(count: usize, size: usize) -> *mut c_void),
    )
}

pub fn memalign(alignment: usize, size: usize) -> *mut c_void {
    growing(
        size,
        || next!(MEMALIGN(alignment: usize, size: usize) -> *mut c_void),
    )
}

pub fn aligned_alloc(alignment: usize, size: usize) -> *mut c_void {
    growing(
        size,
        || next!(ALIGNED_ALLOC(alignment: usize, size: usize) -> *mut c_void),
    )
}

pub fn posix_memalign(result: &mut *mut c_void, alignment: usize, size: usize) -> c_int {
    let mut error = 0;
    growing(size, || {
        error =
            next!(POSIX_MEMALIGN(result: &mut *mut c_void, alignment: usize, size: usize) -> c_int);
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
        || next!(REALLOC(block: *mut c_void, size: usize) -> *mut c_void),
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

/// The start of `struct link_map` in <link.h>.
#[repr(C)]
struct LinkMap {
    bias: u64,
    name: *const i8,
    dynamic: *const [u64; 2],
    next: Option<&'static LinkMap>,
    previous: Option<&'static LinkMap>,
}

impl LinkMap {
    fn entry(&self, tag: u64) -> Option<u64> {
        // SAFETY: the dynamic section ends in DT_NULL.
        let entries = (0..).map(|position| unsafe { *self.dynamic.add(position) });
        entries
            .take_while(|entry| entry[0] != DT_NULL)
            .find_map(|entry| (entry[0] == tag).then_some(entry[1]))
    }

    /// The names of its dynamic symbols.
    fn names(&self) -> Option<&'static [u8]> {
        // The loader relocates the address only in a writable section, which the vDSO's is not.
        let start = self.entry(DT_STRTAB).filter(|&start| start > self.bias)?;
        Some(modules::memory(start..start + self.entry(DT_STRSZ)?))
    }
}

fn own_link_map() -> Option<&'static LinkMap> {
    link_map_of(own_link_map as *mut c_void)
}

/// Whether some module names a function that would take a pool's object past us, to an allocator
/// that does not know it.
pub fn is_bypassed() -> bool {
    /// The ends of such names: glibc's, then those of jemalloc, mimalloc and tcmalloc.
    const ENDINGS: [&str; 8] = [
        "__libc_free\0",
        "__libc_realloc\0",
        "allocx\0",
        "mi_free\0",
        "mi_realloc\0",
        "mi_usable_size\0",
        "tc_free\0",
        "tc_realloc\0",
    ];
    let [libc, allocator] = [c"gnu_get_libc_version", c"malloc"]
        .map(|name| link_map_of(lookup(name)).map(std::ptr::from_ref));
    let endings = &ENDINGS[..if libc == allocator { 2 } else { ENDINGS.len() }];
    // A wrapper underneath is a caller like any other.
    let defines = |map: &LinkMap, ending: &str| {
        let found = |name| link_map_of(lookup(name)).is_some_and(|owner| std::ptr::eq(owner, map));
        let map = Some(std::ptr::from_ref(map));
        map == libc || map == allocator && (!ending.starts_with("__libc") || found(c"__libc_free"))
    };
    let first = successors(own_link_map(), |map| map.previous).last();
    successors(first, |map| map.next).any(|map| {
        let names = map.names().unwrap_or_default();
        endings.iter().any(|ending| {
            memchr::memmem::find(names, ending.as_bytes()).is_some() && !defines(map, ending)
        })
    })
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
    next::resolve();
    // SAFETY: the name is terminated.
    let first = link_map_of(unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"calloc".as_ptr()) })?;
    IS_WRAPPED.store(!std::ptr::eq(first, own_link_map()?), Relaxed);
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
    // GNU ld, which links glibc, puts the names right after the symbols.
    let (start, end) = (libc.entry(DT_SYMTAB)?, libc.entry(DT_STRTAB)?);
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
    let segments = unsafe { modules::segments_at(header) }.unwrap_or_default();
    segments
        .iter()
        .find(|segment| segment.p_flags & libc::PF_X != 0)
        .map_or(0, |segment| header + segment.p_vaddr)
}

#[unsafe(naked)]
extern "C" fn realloc_entry() {
    std::arch::naked_asm!(".cfi_startproc", "mov rdx, rsp", "mov rcx, rbp", "jmp {}", ".cfi_endproc", sym super::realloc)
}
