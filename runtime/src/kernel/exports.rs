//! Functions of libc that matter even while no system call is watched.

use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64};

use super::{locking, restrictions};
use crate::engine::{self, Engine};
use crate::host::symbols::lookup;
use crate::os::phase::{POOLING, WATCHING};
use crate::os::sys;

static LIBC_SYSCALL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
/// libc's ways to `exec`, which reach the kernel without calling each other's symbols. `export!`
/// names them by their positions.
const EXEC_NAMES: [&CStr; 9] = [
    c"execve",
    c"execv",
    c"execvp",
    c"execvpe",
    c"execl",
    c"execlp",
    c"execle",
    c"fexecve",
    c"execveat",
];
static LIBC_EXEC: [AtomicPtr<c_void>; EXEC_NAMES.len()] =
    [const { AtomicPtr::new(std::ptr::null_mut()) }; _];
/// The process that stays compressed through an `exec`, or 0.
static LAUNCHED: AtomicU64 = AtomicU64::new(0);

/// Early, because a later `dlsym` would clear the program's `dlerror`.
pub fn resolve() {
    LIBC_SYSCALL.store(lookup(c"syscall"), Relaxed);
    for (function, name) in LIBC_EXEC.iter().zip(EXEC_NAMES) {
        function.store(lookup(name), Relaxed);
    }
}

pub fn hand_on_from(process: u64) {
    LAUNCHED.store(process, Relaxed);
}

/// A child, of `vfork` too, has another process id, and takes no lock here.
fn prepare_for_exec() {
    if engine::is_open() && !WATCHING.load(Relaxed) && LAUNCHED.load(Relaxed) == sys::process_id() {
        engine::locked(Engine::prepare_for_exec);
    }
}

/// Goes on to the function at position `r11` of [`EXEC_NAMES`], with every argument as it was: some
/// take any number of them.
///
/// # Safety
/// As for that function.
#[unsafe(naked)]
pub unsafe extern "C" fn exec() {
    extern "C" fn next(position: usize) -> *mut c_void {
        if LIBC_EXEC[position].load(Relaxed).is_null() {
            resolve();
        }
        prepare_for_exec();
        LIBC_EXEC[position].load(Relaxed)
    }
    std::arch::naked_asm!(
        ".cfi_startproc",
        "push rdi; push rsi; push rdx; push rcx; push r8; push r9; push rax",
        ".cfi_adjust_cfa_offset 56",
        "mov rdi, r11; call {next}; mov r11, rax",
        "pop rax; pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi",
        ".cfi_adjust_cfa_offset -56",
        "jmp r11",
        ".cfi_endproc",
        next = sym next
    )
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
    if matches!(number, libc::SYS_execve | libc::SYS_execveat) {
        prepare_for_exec();
    }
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
        engine::locked(|engine| {
            engine.watch();
            _ = engine.jit.text.modules.refresh();
        });
    }
    // SAFETY: the caller's.
    unsafe { syscall(libc::SYS_chroot, path as u64, 0, 0, 0, 0, 0) as c_int }
}
