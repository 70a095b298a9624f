//! Functions of libc that matter even while no system call is watched.

use std::ffi::{c_char, c_int, c_long, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use super::{locking, restrictions};
use crate::engine::{self, Engine};
use crate::host::symbols::lookup;
use crate::os::phase::POOLING;
use crate::os::sys;

static LIBC_SYSCALL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

/// Early, because a later `dlsym` would clear the program's `dlerror`.
pub fn resolve() {
    LIBC_SYSCALL.store(lookup(c"syscall"), Relaxed);
}

/// `_exit`, which runs no destructor.
pub extern "C" fn exit(status: c_int) -> ! {
    engine::finish();
    loop {
        // SAFETY: the program's own call.
        unsafe { sys::call(libc::SYS_exit_group, [status as u64]) };
    }
}

/// libseccomp installs its filters through this.
///
/// # Safety
/// As for libc's.
pub unsafe extern "C" fn syscall(
    number: c_long,
    first: u64,
    second: u64,
    third: u64,
    fourth: u64,
    fifth: u64,
    sixth: u64,
) -> c_long {
    restrictions::prepare(number, [first, second, third]);
    if number == libc::SYS_mlockall
        && let Some(result) = locking::lock_all(first)
    {
        if result < 0 {
            // SAFETY: this thread's own.
            unsafe { *libc::__errno_location() = -result as c_int };
        }
        return result.max(-1);
    }
    if LIBC_SYSCALL.load(Relaxed).is_null() {
        resolve();
    }
    // SAFETY: the caller's. Going through libc has the call watched like any other.
    unsafe {
        let next: unsafe extern "C" fn(c_long, u64, u64, u64, u64, u64, u64) -> c_long =
            std::mem::transmute(LIBC_SYSCALL.load(Relaxed));
        next(number, first, second, third, fourth, fifth, sixth)
    }
}

/// An unprivileged program comes here before it can install a seccomp filter.
///
/// # Safety
/// As for libc's.
pub unsafe extern "C" fn prctl(
    option: c_int,
    second: u64,
    third: u64,
    fourth: u64,
    fifth: u64,
) -> c_int {
    let first = option as u64;
    // SAFETY: the caller's.
    unsafe { syscall(libc::SYS_prctl, first, second, third, fourth, fifth, 0) as c_int }
}

pub extern "C" fn mlockall(flags: c_int) -> c_int {
    // SAFETY: it changes no contents.
    unsafe { syscall(libc::SYS_mlockall, flags as u64, 0, 0, 0, 0, 0) as c_int }
}

/// Watching cannot begin without /proc, which the new root is unlikely to have.
///
/// # Safety
/// As for libc's.
pub unsafe extern "C" fn chroot(path: *const c_char) -> c_int {
    if POOLING.load(Relaxed) {
        engine::locked(Engine::watch);
    }
    // SAFETY: the caller's.
    unsafe { syscall(libc::SYS_chroot, path as u64, 0, 0, 0, 0, 0) as c_int }
}
