//! What a module whose sites have blocks calls in place of some functions of libc's. They pass on to those
//! whatever is not for them.

use std::ffi::CStr;
use std::mem::transmute;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::bulk;
use super::sorting::{self, Compare, Sort};
use crate::engine::Engine;
use crate::host::symbols::lookup;
use crate::policy::blocks::BULK_FROM;
use crate::store::{self, Handle};

const NAMES: [&CStr; 5] = [c"memcpy", c"memmove", c"memset", c"qsort", c"qsort_r"];
const MEMSET: usize = 2;
const QSORT_R: usize = 4;
static NEXT: [AtomicU64; NAMES.len()] = [const { AtomicU64::new(0) }; _];

/// For the constructor, because a later `dlsym` would clear the program's `dlerror`.
pub fn resolve() {
    (NEXT.iter().zip(NAMES)).for_each(|(next, name)| next.store(lookup(name) as u64, Relaxed));
}

/// An address in libc's code.
pub(super) fn in_libc() -> u64 {
    NEXT[QSORT_R].load(Relaxed)
}

/// Has the modules that the pool's sites are in call the functions here.
pub(super) fn serve_modules_of(engine: &mut Engine, pool: Handle) {
    let sites = (engine.sites.origins.get(&pool.id)).map_or(&[][..], |it| &it.sites);
    let ours: [*const (); NAMES.len()] = [
        memory::<0> as _,
        memory::<1> as _,
        memory::<2> as _,
        sort::<3> as _,
        sort::<4> as _,
    ];
    let modules = engine.jit.text.modules.all.iter();
    for module in modules.filter(|it| sites.iter().any(|site| site.module == it.name())) {
        for ((name, next), ours) in NAMES.iter().zip(&NEXT).zip(ours) {
            module.redirect(name, next.load(Relaxed), ours as u64);
        }
    }
}

extern "C" fn memory<const WHICH: usize>(to: u64, second: u64, len: u64) -> u64 {
    if len >= BULK_FROM && (store::containing(to).is_some() || store::containing(second).is_some())
    {
        return memory_in_pool::<WHICH>(to, second, len);
    }
    pass_on::<WHICH>(to, second, len)
}

#[inline(never)]
extern "C" fn memory_in_pool<const WHICH: usize>(to: u64, second: u64, len: u64) -> u64 {
    // SAFETY: the program's own call.
    let is_done = unsafe {
        match WHICH {
            MEMSET => bulk::fill(to, second as u8, len),
            _ => bulk::copy(to, second, len),
        }
    };
    if is_done {
        to
    } else {
        pass_on::<WHICH>(to, second, len)
    }
}

#[inline(always)]
fn pass_on<const WHICH: usize>(to: u64, second: u64, len: u64) -> u64 {
    // SAFETY: a module is served only once that is libc's function, which takes three words.
    let next: extern "C" fn(u64, u64, u64) -> u64 = unsafe { transmute(NEXT[WHICH].load(Relaxed)) };
    next(to, second, len)
}

/// `qsort` ignores a fifth argument, and its `compare` a third.
extern "C" fn sort<const WHICH: usize>(
    base: u64,
    count: u64,
    size: u64,
    compare: Compare,
    context: u64,
) {
    // SAFETY: as in `pass_on`, and the program's own call.
    unsafe {
        let [next, with_context] =
            [WHICH, QSORT_R].map(|it| transmute::<u64, Option<Sort>>(NEXT[it].load(Relaxed)));
        if !(with_context.is_some_and(sorting::is_like)
            && sorting::sort(base, count, size, compare, context))
        {
            next.inspect(|next| next(base, count, size, compare, context));
        }
    }
}
