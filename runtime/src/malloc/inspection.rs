//! glibc's calls about the heap as a whole, which have to cover the pools too.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use crate::alloc::free::FreeList;
use crate::alloc::{cursor, underneath};
use crate::host::thread;
use crate::os::phase::SEALED;
use crate::{engine, store};

pub extern "C" fn malloc_trim(pad: usize) -> c_int {
    if let Some(thread) = thread::existing() {
        cursor::flush(thread);
    }
    let has_pools = store::all().next().is_some();
    let trimmed = has_pools && !SEALED.load(Relaxed) && engine::locked(|engine| engine.sweep(true));
    underneath::trim(pad) | c_int::from(trimmed)
}

/// Objects count at their wide size, which is what the program has asked for.
pub extern "C" fn mallinfo2() -> libc::mallinfo2 {
    let mut info = underneath::mallinfo2();
    for usage in store::all().map(|pool| FreeList(pool).usage(cursor::objects_in_all(pool.id))) {
        info.arena += usage.bytes as usize;
        info.uordblks += (usage.bytes - usage.free_bytes) as usize;
        info.fordblks += usage.free_bytes as usize;
        info.ordblks += usage.free_objects as usize;
    }
    info
}

/// Its counts wrap round, as glibc's do.
pub extern "C" fn mallinfo() -> libc::mallinfo {
    // SAFETY: both have the same ten counts, and nothing else.
    unsafe {
        let counts: [usize; 10] = std::mem::transmute(mallinfo2());
        std::mem::transmute(counts.map(|count| count as c_int))
    }
}
