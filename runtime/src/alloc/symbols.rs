//! Who defines and who names the malloc family, as the loader sees it at the start.

use std::ffi::CStr;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use emitter::descriptors::ALLOCATORS;
use goblin::elf::dynamic::{DT_STRTAB, DT_SYMTAB};

use super::underneath::{self, next};
use crate::host::symbols::{
    LinkMap, first_definition, link_map_of, link_maps, lookup, own_link_map,
};
use crate::os::sys::{self, Errno};

/// The table's entry for each of [`ALLOCATORS`]. libstdc++'s only call `malloc` and `free`, but a
/// program may replace any of them, and its sized `delete` then calls the replacement.
pub fn plain_allocators() -> [u64; ALLOCATORS.len()] {
    let is_cxx = |name: &CStr| name.to_bytes().starts_with(b"_Z");
    let libstdcxx = link_maps().find(|map| map.path().ends_with(b"/libstdc++.so.6"));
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
    const ENDINGS: [&CStr; 8] = [
        c"__libc_free",
        c"__libc_realloc",
        c"allocx",
        c"mi_free",
        c"mi_realloc",
        c"mi_usable_size",
        c"tc_free",
        c"tc_realloc",
    ];
    let [libc, allocator] = [c"gnu_get_libc_version", c"malloc"]
        .map(|name| link_map_of(lookup(name)).map(std::ptr::from_ref));
    let endings = &ENDINGS[..if libc == allocator { 2 } else { ENDINGS.len() }];
    let is_listed = |name: &CStr| {
        endings
            .iter()
            .any(|it| name.to_bytes().ends_with(it.to_bytes()))
    };
    // An import whose address the program takes is among its defined symbols.
    let mut maps = link_maps();
    let program = maps.next();
    program.is_some_and(|program| endings.iter().any(|ending| program.has_name(ending)))
        || maps.filter_map(LinkMap::imports).flatten().any(is_listed)
}

/// Makes later lookups that go straight to libc, as with `RTLD_DEEPBIND` or `RTLD_NEXT`, find our
/// `free` and its like: libc's own cannot take a pool's objects.
/// `ours` are `free`, `malloc_usable_size` and `realloc`.
pub fn claim_lookups(ours: [*const (); 3]) -> Result<(), Reason> {
    // Resolved first, or they would find the changed symbols.
    next::resolve();
    let is_same = |a, b| std::ptr::eq::<LinkMap>(a, b);
    let first = link_map_of(first_definition(c"calloc")).zip(own_link_map());
    underneath::IS_WRAPPED.store(first.is_some_and(|(a, b)| !is_same(a, b)), Relaxed);
    let [libc, allocator] = [c"gnu_get_libc_version", c"malloc"].map(|it| link_map_of(lookup(it)));
    let Some((libc, allocator)) = libc.zip(allocator) else {
        return Ok(());
    };
    // A lookup that fails allocates, and leaves an error for `dlerror`.
    let optional = [
        (&next::FREE_SIZED, c"free_sized"),
        (&next::FREE_ALIGNED_SIZED, c"free_aligned_sized"),
    ];
    for (function, name) in optional.into_iter().filter(|it| allocator.has_name(it.1)) {
        function.store(lookup(name), Relaxed);
    }
    if !is_same(libc, allocator) {
        return Ok(());
    }
    underneath::IS_GLIBC.store(true, Relaxed);
    // GNU ld, which links glibc, puts the names right after the symbols.
    let table = libc.entry(DT_SYMTAB).zip(libc.entry(DT_STRTAB));
    match table.filter(|(start, end)| end.wrapping_sub(*start) < 1 << 20) {
        Some((start, end)) => redirect(libc, start..end, ours).or(Err(Reason::Mdwe)),
        None => Ok(()),
    }
}

fn redirect(libc: &LinkMap, table: Range<u64>, ours: [*const (); 3]) -> Result<(), Errno> {
    let theirs =
        [c"free", c"malloc_usable_size", c"realloc"].map(|name| lookup(name) as u64 - libc.bias);
    let start = sys::page_down(table.start);
    let len = sys::page_up(table.end) - start;
    // SAFETY: libc has its ELF header at its bias, and its program headers right after that.
    let segments: &[libc::Elf64_Phdr] = unsafe {
        let header = &*(libc.bias as *const libc::Elf64_Ehdr);
        std::slice::from_raw_parts((libc.bias + header.e_phoff) as _, header.e_phnum.into())
    };
    // Older linkers put the table in the same segment as the code.
    let has_code = (segments.iter())
        .any(|it| it.p_flags & libc::PF_X != 0 && libc.bias + it.p_vaddr < start + len);
    let protection = if has_code {
        sys::READ_EXECUTE
    } else {
        libc::PROT_READ
    };
    let count = (table.end - table.start) as usize / size_of::<libc::Elf64_Sym>();
    // SAFETY: the table is in a read-only segment, and there are no other threads yet.
    unsafe {
        sys::protect(start, len, protection | libc::PROT_WRITE)?;
        for symbol in std::slice::from_raw_parts_mut(table.start as *mut libc::Elf64_Sym, count) {
            if let Some(position) = theirs.iter().position(|&value| value == symbol.st_value) {
                symbol.st_value = (ours[position] as u64).wrapping_sub(libc.bias);
            }
        }
        sys::protect(start, len, protection)
    }
}
