//! Who defines and who names the malloc family, as the loader sees it at the start.

use std::ffi::{CStr, c_int, c_void};
use std::iter::successors;
use std::sync::atomic::Ordering::Relaxed;

use emitter::descriptors::ALLOCATORS;
use goblin::elf::dynamic::{DT_NULL, DT_STRSZ, DT_STRTAB, DT_SYMTAB};

use super::underneath::{self, lookup};
use crate::code::modules;
use crate::sys;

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

fn link_maps() -> impl Iterator<Item = &'static LinkMap> {
    let first = successors(own_link_map(), |map| map.previous).last();
    successors(first, |map| map.next)
}

/// `name` must be defined: a lookup that fails allocates, and leaves an error for `dlerror`.
fn first_definition(name: &CStr) -> *mut c_void {
    // SAFETY: `name` is terminated.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}

/// The table's entry for each of [`ALLOCATORS`]. libstdc++'s only call `malloc` and `free`, but a
/// program may replace any of them, and its sized `delete` then calls the replacement.
pub fn plain_allocators() -> [u64; ALLOCATORS.len()] {
    let is_cxx = |name: &CStr| name.to_bytes().starts_with(b"_Z");
    let libstdcxx = link_maps().find(|map| {
        // SAFETY: the loader gives every module a terminated name.
        let path = unsafe { CStr::from_ptr(map.name) };
        path.to_bytes().ends_with(b"/libstdc++.so.6")
    });
    let addresses = ALLOCATORS.map(|name| {
        let owner = if is_cxx(name) {
            libstdcxx?
        } else {
            own_link_map()?
        };
        let address = first_definition(name);
        std::ptr::eq(link_map_of(address)?, owner).then_some(address as u64)
    });
    let all_plain = addresses.iter().all(Option::is_some);
    std::array::from_fn(|position| {
        let address = addresses[position].filter(|_| all_plain || !is_cxx(ALLOCATORS[position]));
        address.unwrap_or(0)
    })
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
    link_maps().any(|map| {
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
    underneath::next::resolve();
    let first = link_map_of(first_definition(c"calloc"))?;
    underneath::IS_WRAPPED.store(!std::ptr::eq(first, own_link_map()?), Relaxed);
    if !std::ptr::eq(link_map_of(lookup(c"malloc"))?, libc) {
        return None;
    }
    underneath::IS_GLIBC.store(true, Relaxed);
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
