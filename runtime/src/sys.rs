//! System calls that bypass libc, whose own are patched and set `errno`.

use std::arch::asm;
use std::ffi::CStr;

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

/// A call whose arguments are plain numbers, and which changes no memory.
pub fn call_by_value<const N: usize>(number: c_long, arguments: [u64; N]) -> i64 {
    // SAFETY: as this function's name requires of `number`.
    unsafe { call(number, arguments) }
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

fn anonymous(address: u64, len: u64, protection: c_int, flags: c_int) -> Option<u64> {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: nothing that is mapped changes, but for `reserve`, whose caller answers for it.
    u64::try_from(unsafe {
        call(
            libc::SYS_mmap,
            [address, len, protection as u64, flags as u64, !0, 0],
        )
    })
    .ok()
}

pub fn map(len: u64, protection: c_int) -> Option<u64> {
    anonymous(0, len, protection, 0)
}

/// Maps zeros exactly at `address`, unless something is there.
pub fn map_at(address: u64, len: u64, protection: c_int) -> Option<u64> {
    if len == 0 {
        return Some(address);
    }
    anonymous(address, len, protection, libc::MAP_FIXED_NOREPLACE)
        .filter(|&mapped| mapped == address)
}

/// # Safety
/// As for [`unmap`].
pub unsafe fn reserve(address: u64, len: u64) {
    anonymous(address, len, libc::PROT_NONE, libc::MAP_FIXED);
}

/// # Safety
/// Whatever uses the range must cope with a fault.
pub unsafe fn unmap(address: u64, len: u64) {
    // SAFETY: the caller's.
    unsafe { call(libc::SYS_munmap, [address, len]) };
}

/// # Safety
/// Whatever uses the range must cope with the new protection.
pub unsafe fn protect(address: u64, len: u64, protection: c_int) -> Option<()> {
    // SAFETY: the caller's.
    (unsafe { call(libc::SYS_mprotect, [address, len, protection as u64]) } == 0).then_some(())
}

/// # Safety
/// If `advice` discards memory, nothing may need it.
pub unsafe fn advise(address: u64, len: u64, advice: c_int) {
    // SAFETY: the caller's.
    unsafe { call(libc::SYS_madvise, [address, len, advice as u64]) };
}

pub fn is_mapped(address: u64) -> bool {
    let mut resident = 0u8;
    // SAFETY: the kernel writes one byte for one page.
    unsafe {
        call(
            libc::SYS_mincore,
            [page_down(address), 1, address_of(&raw mut resident)],
        ) == 0
    }
}

pub fn process_id() -> u64 {
    call_by_value(libc::SYS_getpid, []) as u64
}

pub fn thread_id() -> u64 {
    call_by_value(libc::SYS_gettid, []) as u64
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

pub fn cpu_seconds() -> f64 {
    clock(libc::CLOCK_PROCESS_CPUTIME_ID)
}

pub fn soft_limit(resource: libc::__rlimit_resource_t) -> u64 {
    let mut limits = [0u64; 2];
    // SAFETY: `limits` has the layout of an rlimit.
    unsafe {
        call(
            libc::SYS_getrlimit,
            [resource.into(), address_of(&raw mut limits)],
        )
    };
    limits[0]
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

/// An open descriptor.
pub struct File(pub u64);

impl File {
    pub fn open(path: &CStr, flags: c_int) -> Option<Self> {
        // SAFETY: `path` is terminated.
        let opened = unsafe {
            call(
                libc::SYS_open,
                [address_of(path), (flags | libc::O_CLOEXEC) as u64, 0o666],
            )
        };
        u64::try_from(opened).ok().map(Self)
    }

    pub fn read_all(&self) -> Vec<u8> {
        let (mut bytes, mut chunk) = (Vec::new(), [0; 4096]);
        // SAFETY: the kernel writes at most the bytes of `chunk`.
        while let Ok(count @ 1..) = usize::try_from(unsafe {
            call(libc::SYS_read, [self.0, address_of(&raw mut chunk), 4096])
        }) {
            bytes.extend(&chunk[..count]);
        }
        bytes
    }
}

impl Drop for File {
    fn drop(&mut self) {
        call_by_value(libc::SYS_close, [self.0]);
    }
}

pub fn write_all(descriptor: u64, mut bytes: &[u8]) -> Option<()> {
    while !bytes.is_empty() {
        // SAFETY: the kernel only reads `bytes`.
        let written = unsafe {
            call(
                libc::SYS_write,
                [descriptor, address_of(bytes), bytes.len() as u64],
            )
        };
        bytes = &bytes[usize::try_from(written).ok()?..];
    }
    Some(())
}

pub fn status(descriptor: u64) -> Option<libc::stat> {
    let mut status = std::mem::MaybeUninit::<libc::stat>::uninit();
    // SAFETY: on x86-64 libc's stat is the kernel's, and success fills it.
    unsafe {
        (call(
            libc::SYS_fstat,
            [descriptor, address_of(status.as_mut_ptr())],
        ) == 0)
            .then(|| status.assume_init())
    }
}

/// Ends the process as `abort` would without a handler.
pub fn die(message: &str) -> ! {
    for part in ["ptrpress: ", message, "\n"] {
        write_all(2, part.as_bytes());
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
    loop {
        call_by_value(libc::SYS_tgkill, [process_id(), thread_id(), abort]);
    }
}
