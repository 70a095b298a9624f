//! System calls that bypass libc, whose own are patched and set `errno`.
//!
//! A seccomp filter must allow every call that the runtime makes, so `kernel/filters/needs.rs` and
//! `docs/hardening.md` list them, and the suite runs under a filter that is made from that list.

use std::arch::asm;
use std::ops::Range;

use libc::{c_int, c_long};

pub const PAGE: u64 = 4096;
pub const HUGE_PAGE: u64 = 2 << 20;
pub const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
pub const READ_EXECUTE: c_int = libc::PROT_READ | libc::PROT_EXEC;

/// Returns a negated error number on failure.
///
/// # Safety
/// The call must be sound with these arguments.
pub unsafe fn call<const N: usize>(number: c_long, given: [u64; N]) -> i64 {
    let argument = |position: usize| given.get(position).copied().unwrap_or(0);
    let result;
    // SAFETY: the caller answers for the call's effects; these are the registers that it uses.
    unsafe {
        asm!("syscall", inlateout("rax") number => result, in("rdi") argument(0), in("rsi") argument(1),
            in("rdx") argument(2), in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
            lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    result
}

/// Why the kernel has refused a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub i32);

/// # Safety
/// As for [`call`].
pub unsafe fn attempt<const N: usize>(number: c_long, given: [u64; N]) -> Result<u64, Errno> {
    // SAFETY: the caller's.
    let result = unsafe { call(number, given) };
    u64::try_from(result).or(Err(Errno(-result as i32)))
}

pub fn address_of<T: ?Sized>(value: *const T) -> u64 {
    value.cast::<u8>() as u64
}

pub fn page_down(address: u64) -> u64 {
    address & !(PAGE - 1)
}

pub fn page_up(address: u64) -> u64 {
    address.next_multiple_of(PAGE)
}

fn anonymous(address: u64, len: u64, protection: c_int, flags: c_int) -> Result<u64, Errno> {
    let flags = (flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
    // SAFETY: nothing that is mapped changes.
    unsafe { attempt(libc::SYS_mmap, [address, len, protection as u64, flags, !0]) }
}

/// Maps zeros anywhere, and is refused whenever a program's `mmap` would be.
pub fn map(len: u64, protection: c_int) -> Result<u64, Errno> {
    anonymous(0, len, protection, 0)
}

/// Maps zeros exactly at `address`, unless something is there.
pub fn map_at(address: u64, len: u64, protection: c_int) -> Result<u64, Errno> {
    if len == 0 {
        return Ok(address);
    }
    let flags = libc::MAP_FIXED_NOREPLACE | libc::MAP_NORESERVE;
    // Before Linux 4.17 the address is only a hint.
    anonymous(address, len, protection, flags)
        .and_then(|at| (at == address).then_some(at).ok_or(Errno(libc::EEXIST)))
}

/// # Safety
/// Whatever uses the range must cope with a fault.
pub unsafe fn unmap(address: u64, len: u64) {
    // SAFETY: the caller's.
    unsafe { call(libc::SYS_munmap, [address, len]) };
}

/// # Safety
/// Whatever uses the range must cope with the new protection.
pub unsafe fn protect(address: u64, len: u64, protection: c_int) -> Result<(), Errno> {
    // SAFETY: the caller's.
    unsafe { attempt(libc::SYS_mprotect, [address, len, protection as u64]) }.map(drop)
}

/// # Safety
/// If `advice` discards memory, nothing may need it.
pub unsafe fn advise(address: u64, len: u64, advice: c_int) {
    // SAFETY: the caller's.
    unsafe { call(libc::SYS_madvise, [address, len, advice as u64]) };
}

pub fn is_mapped(address: u64) -> bool {
    // An asynchronous `msync` has had nothing to do since Linux 2.6.19, but to check its range.
    let arguments = [page_down(address), 1, libc::MS_ASYNC as u64];
    // The last page's range wraps round to an empty one.
    // SAFETY: it changes nothing.
    address >> 63 == 0 && unsafe { call(libc::SYS_msync, arguments) } == 0
}

pub fn process_id() -> u64 {
    // SAFETY: it changes nothing.
    unsafe { call(libc::SYS_getpid, []) as u64 }
}

pub fn thread_id() -> u64 {
    // SAFETY: it changes nothing.
    unsafe { call(libc::SYS_gettid, []) as u64 }
}

/// To a thread of this process. Signal 0 only asks whether that exists.
pub fn send(thread: u64, signal: c_int) -> Result<(), Errno> {
    // SAFETY: any code must cope with a signal.
    unsafe { attempt(libc::SYS_tgkill, [process_id(), thread, signal as u64]) }.map(drop)
}

pub fn exists(process: u64) -> bool {
    // SAFETY: signal 0 is not sent.
    unsafe { attempt(libc::SYS_tgkill, [process, process, 0]) != Err(Errno(libc::ESRCH)) }
}

pub fn futex(address: u64, operation: c_int, value: u32) {
    let operation = (operation | libc::FUTEX_PRIVATE_FLAG) as u64;
    // SAFETY: the operations that wait and wake change no memory.
    unsafe { call(libc::SYS_futex, [address, operation, value.into()]) };
}

/// A private futex is known by its address alone, which need not be mapped.
pub fn wake_all(address: u64) {
    futex(address, libc::FUTEX_WAKE, i32::MAX as u32);
}

pub fn unlock(range: Range<u64>) -> Result<(), Errno> {
    // SAFETY: it changes no contents.
    unsafe { attempt(libc::SYS_munlock, [range.start, range.end - range.start]) }.map(drop)
}

/// # Safety
/// The bytes must stay mapped and unchanged for as long as the result is used.
pub unsafe fn memory(range: Range<u64>) -> &'static [u8] {
    let len = range.end.saturating_sub(range.start) as usize;
    // SAFETY: the caller's.
    unsafe { std::slice::from_raw_parts(range.start as *const u8, len) }
}

/// Returns the mask that the thread had.
pub fn change_signal_mask(how: c_int, mask: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: both masks are locals of the size given.
    unsafe {
        call(
            libc::SYS_rt_sigprocmask,
            [how as u64, address_of(&mask), address_of(&raw mut old), 8],
        )
    };
    old
}

fn clock(id: libc::clockid_t) -> f64 {
    let mut time = [0i64; 2];
    // SAFETY: `time` has the layout of a timespec.
    unsafe {
        call(
            libc::SYS_clock_gettime,
            [id as u64, address_of(&raw mut time)],
        )
    };
    time[0] as f64 + time[1] as f64 / 1e9
}

pub fn seconds() -> f64 {
    clock(libc::CLOCK_MONOTONIC)
}

pub fn thread_seconds() -> f64 {
    clock(libc::CLOCK_THREAD_CPUTIME_ID)
}

pub fn cpu_seconds() -> f64 {
    clock(libc::CLOCK_PROCESS_CPUTIME_ID)
}

/// Returns the soft and the hard limit, after which it sets the `new` ones.
pub fn exchange_limits(resource: libc::__rlimit_resource_t, new: Option<[u64; 2]>) -> [u64; 2] {
    let mut old = [libc::RLIM_INFINITY; 2];
    let new = new.as_ref().map_or(0, |new| address_of(new));
    let arguments = [0, resource.into(), new, address_of(&raw mut old)];
    // SAFETY: both arrays have the layout of an rlimit.
    unsafe { call(libc::SYS_prlimit64, arguments) };
    old
}

pub fn soft_limit(resource: libc::__rlimit_resource_t) -> u64 {
    exchange_limits(resource, None)[0]
}

pub fn random() -> u64 {
    let mut value = 0u64;
    // SAFETY: the kernel writes at most the 8 bytes of `value`.
    unsafe {
        call(
            libc::SYS_getrandom,
            [address_of(&raw mut value), 8, libc::GRND_NONBLOCK.into()],
        )
    };
    value
}

/// Ends the process as `abort` would without a handler.
pub fn die(message: &str) -> ! {
    for part in ["ptrpress: ", message, "\n"] {
        // SAFETY: the kernel only reads `part`.
        unsafe { call(libc::SYS_write, [2, address_of(part), part.len() as u64]) };
    }
    let (abort, default_action) = (libc::SIGABRT as u64, [0u64; 4]);
    // SAFETY: `default_action` has the layout of the kernel's sigaction.
    unsafe {
        call(
            libc::SYS_rt_sigaction,
            [abort, address_of(&default_action), 0, 8],
        )
    };
    change_signal_mask(libc::SIG_UNBLOCK, 1 << (abort - 1));
    _ = send(thread_id(), libc::SIGABRT);
    // The first process of a PID namespace is deaf to that, but not to a fault.
    change_signal_mask(libc::SIG_SETMASK, !0);
    // SAFETY: with SIGSEGV blocked, the kernel ends the process here.
    unsafe { asm!("hlt", options(noreturn)) }
}
