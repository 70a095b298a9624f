//! Who defines and who names the malloc family, as the loader sees it at the start.

use std::ffi::CStr;
use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use emitter::descriptors::ALLOCATORS;

use super::underneath::{self, next};
use crate::host::symbols::{
    LinkMap, first_definition, link_map_of, link_maps, lookup, own_link_map,
};

/// The table's entry for each of [`ALLOCATORS`]. libstdc++'s only call `malloc` and `free`, but a
/// program may replace any of them, and its sized `delete` then calls the replacement.
pub fn plain_allocators() -> [u64; ALLOCATORS.len()] {
    let is_cxx = |name: &CStr| name.to_bytes().starts_with(b"_Z");
    let libstdcxx = link_maps().find(|map| map.path().ends_with(b"/libstdc++.so.6"));
    let addresses = ALLOCATORS.map(|name| {
        let address = (libstdcxx.is_some() || !is_cxx(name)).then(|| first_definition(name))?;
        let owner = link_map_of(address)?;
        // Those of a library underneath have become the runtime's own.
        let plain = [own_link_map(), libstdcxx.filter(|_| is_cxx(name))];
        (plain
            .into_iter()
            .flatten()
            .any(|it| std::ptr::eq(it, owner)))
        .then_some(address as u64)
    });
    let all_plain = addresses.iter().all(Option::is_some);
    std::array::from_fn(|position| {
        let address = addresses[position].filter(|_| all_plain || !is_cxx(ALLOCATORS[position]));
        address.unwrap_or(0)
    })
}

/// Whether some module imports a name that ends in one of these.
pub fn is_any_imported(endings: &[&CStr]) -> bool {
    let is_listed = |name: &CStr| {
        endings
            .iter()
            .any(|it| name.to_bytes().ends_with(it.to_bytes()))
    };
    // An import whose address the program takes is among its defined symbols.
    let mut maps = link_maps().take_while(|_| !endings.is_empty());
    let program = maps.next();
    program.is_some_and(|program| endings.iter().any(|ending| program.has_name(ending)))
        || maps.filter_map(LinkMap::imports).flatten().any(is_listed)
}

/// Sees to it that no name can take a pool's object past us, to an allocator that does not know it.
/// An error is why nothing may be pooled.
///
/// `ours` are `free`, `malloc_usable_size` and `realloc`. Another allocator than libc's goes to
/// `claim_library`, which returns `None` if it does not know it.
pub fn claim(
    ours: [*const (); 3],
    claim_library: fn(&'static LinkMap) -> Option<Result<(), Reason>>,
) -> Result<(), Reason> {
    /// The ends of such names: glibc's, then those of a library that may be below an unknown wrapper.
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
    let unless_imported = |endings| {
        (!is_any_imported(endings))
            .then_some(())
            .ok_or(Reason::AllocatorBypassed)
    };
    // Resolved first, or they would find the changed symbols.
    next::resolve();
    let is_same = |a, b| std::ptr::eq::<LinkMap>(a, b);
    let first = link_map_of(first_definition(c"calloc")).zip(own_link_map());
    underneath::IS_WRAPPED.store(first.is_some_and(|(a, b)| !is_same(a, b)), Relaxed);
    let [libc, allocator] = [c"gnu_get_libc_version", c"malloc"].map(|it| link_map_of(lookup(it)));
    let Some((libc, allocator)) = libc.zip(allocator) else {
        return unless_imported(&ENDINGS);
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
        return claim_library(allocator).unwrap_or_else(|| unless_imported(&ENDINGS));
    }
    underneath::IS_GLIBC.store(true, Relaxed);
    unless_imported(&ENDINGS[..2]).and(redirect(libc, ours))
}

/// Makes later lookups that go straight to libc, as with `RTLD_DEEPBIND` or `RTLD_NEXT`, find `ours`.
fn redirect(libc: &LinkMap, ours: [*const (); 3]) -> Result<(), Reason> {
    let theirs =
        [c"free", c"malloc_usable_size", c"realloc"].map(|name| lookup(name) as u64 - libc.bias);
    let changes = libc.symbols().iter().filter_map(|symbol| {
        let position = theirs.iter().position(|&value| value == symbol.st_value)?;
        Some((symbol, ours[position] as u64))
    });
    // SAFETY: there are no other threads yet, and ours take whatever libc's do.
    unsafe { libc.redefine(changes) }.or(Err(Reason::Mdwe))
}
