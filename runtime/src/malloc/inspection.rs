//! glibc's calls about the heap as a whole, which have to cover the pools too.

use std::ffi::c_int;
use std::mem::transmute;
use std::sync::atomic::Ordering::Relaxed;

use crate::alloc::free::{FreeList, Usage};
use crate::alloc::{cursor, underneath};
use crate::host::thread;
use crate::os::phase::SEALED;
use crate::{engine, store};

pub extern "C" fn malloc_trim(pad: usize) -> c_int {
    if let Some(thread) = thread::existing() {
        cursor::flush(thread);
    }
    let has_pools = store::all().next().is_some();
    let trimmed =
        has_pools && !SEALED.load(Relaxed) && engine::locked(|engine| engine.sweep(u64::MAX));
    underneath::trim(pad) | c_int::from(trimmed)
}

/// Of all pools. Objects count at their wide size, which is what the program has asked for.
pub(super) fn usage() -> Usage {
    let mut total = Usage {
        bytes: super::blocks::live_bytes(),
        free_bytes: 0,
        free_objects: 0,
    };
    for usage in store::all()
        .filter(|it| !it.has_blocks())
        .map(|pool| FreeList(pool).usage(cursor::objects_in_all(pool.id)))
    {
        total.bytes += usage.bytes;
        total.free_bytes += usage.free_bytes;
        total.free_objects += usage.free_objects;
    }
    total
}

fn add_pools(mut info: libc::mallinfo2) -> libc::mallinfo2 {
    let usage = usage();
    info.arena += usage.bytes as usize;
    info.uordblks += (usage.bytes - usage.free_bytes) as usize;
    info.fordblks += usage.free_bytes as usize;
    info.ordblks += usage.free_objects as usize;
    info
}

pub extern "C" fn mallinfo2() -> libc::mallinfo2 {
    add_pools(underneath::mallinfo2())
}

/// Adds to the counts of a `struct mallinfo`, which wrap round as glibc's do.
pub(super) fn with_pools(counts: [c_int; 10]) -> [c_int; 10] {
    let counts = counts.map(|count| count as u32 as usize);
    // SAFETY: a `mallinfo2` has the same ten counts, and nothing else.
    let counts: [usize; 10] =
        unsafe { transmute(add_pools(transmute::<[usize; 10], libc::mallinfo2>(counts))) };
    counts.map(|count| count as c_int)
}

/// tcmalloc has this one, and no `mallinfo2`.
pub extern "C" fn mallinfo() -> libc::mallinfo {
    // SAFETY: it has ten counts, and nothing else.
    unsafe {
        transmute(with_pools(transmute::<libc::mallinfo, [c_int; 10]>(
            underneath::mallinfo(),
        )))
    }
}
