//! Files, without libc and without relying on the program to have left a descriptor free.

use std::arch::asm;
use std::ffi::CStr;

use libc::{CLONE_FS, CLONE_SIGHAND, CLONE_THREAD, CLONE_VFORK, CLONE_VM, c_int};

use super::sys::{self, Errno, address_of, attempt, call};

/// The flags of the thread that [`with_descriptor`] may start.
pub const OWN_THREAD: c_int = CLONE_VM | CLONE_FS | CLONE_SIGHAND | CLONE_THREAD | CLONE_VFORK;

/// An open descriptor.
pub struct File(pub u64);

impl File {
    pub fn open(path: &CStr, flags: c_int) -> Result<Self, Errno> {
        let flags = (flags | libc::O_CLOEXEC) as u64;
        let arguments = [libc::AT_FDCWD as u64, address_of(path), flags, 0o666];
        // SAFETY: `path` is terminated.
        unsafe { attempt(libc::SYS_openat, arguments) }.map(Self)
    }

    /// Returns how many bytes it has read, which is 0 after an error too.
    pub fn read_at(&self, offset: u64, bytes: &mut [u8]) -> usize {
        let arguments = [
            self.0,
            bytes.as_mut_ptr() as u64,
            bytes.len() as u64,
            offset,
        ];
        // SAFETY: the kernel writes at most `bytes`.
        usize::try_from(unsafe { call(libc::SYS_pread64, arguments) }).unwrap_or(0)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { call(libc::SYS_close, [self.0]) };
    }
}

/// The text of one of the kernel's files.
pub fn read_text(path: &CStr) -> Result<String, Errno> {
    with_descriptor(|| {
        let (file, mut bytes, mut chunk) = (File::open(path, libc::O_RDONLY)?, vec![], [0; 4096]);
        while let count @ 1.. = file.read_at(bytes.len() as u64, &mut chunk) {
            bytes.extend(&chunk[..count]);
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    })
}

pub fn write_all(descriptor: u64, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        let arguments = [descriptor, address_of(bytes), bytes.len() as u64];
        // SAFETY: the kernel only reads `bytes`.
        bytes = &bytes[unsafe { attempt(libc::SYS_write, arguments) }? as usize..];
    }
    Ok(())
}

fn status_at(directory: u64, path: &CStr, flags: c_int) -> Option<libc::stat> {
    let mut status = std::mem::MaybeUninit::<libc::stat>::uninit();
    let result = address_of(status.as_mut_ptr());
    let arguments = [directory, address_of(path), result, flags as u64];
    // SAFETY: on x86-64 libc's stat is the kernel's, and success fills it.
    unsafe { (call(libc::SYS_newfstatat, arguments) == 0).then(|| status.assume_init()) }
}

pub fn status(descriptor: u64) -> Option<libc::stat> {
    status_at(descriptor, c"", libc::AT_EMPTY_PATH)
}

/// `flags` may be `AT_SYMLINK_NOFOLLOW`.
pub fn status_of(path: &CStr, flags: c_int) -> Option<libc::stat> {
    status_at(libc::AT_FDCWD as u64, path, flags)
}

/// Runs `work`, which may have one file open at a time. If the program has used up its
/// descriptors, a thread with a copy of their table runs it, after closing one in the copy.
pub fn with_descriptor<T>(work: impl FnOnce() -> T) -> T {
    let is_full = File::open(c"/", libc::O_PATH).err() == Some(Errno(libc::EMFILE));
    let (mut work, mut result) = (Some(work), None);
    if is_full {
        in_own_thread(&mut || {
            drop(File(sys::soft_limit(libc::RLIMIT_NOFILE).wrapping_sub(1)));
            result = work.take().map(|work| work());
        });
    }
    result.unwrap_or_else(|| work.expect("it has not run")())
}

/// Does nothing if the kernel refuses a thread.
fn in_own_thread(mut work: &mut dyn FnMut()) {
    /// A debugger can keep a thread that has ended for as long as it likes.
    const MAX_WAITS: usize = 1 << 20;
    extern "C" fn run(work: &mut &mut dyn FnMut()) {
        work();
        // SAFETY: this thread has nothing of its own.
        unsafe { call(libc::SYS_exit, [0]) };
    }
    let mask = sys::change_signal_mask(libc::SIG_SETMASK, !0);
    let thread: i64;
    // SAFETY: this thread is suspended until the other has ended, which runs below its red zone.
    unsafe {
        asm!("syscall", "test rax, rax", "jnz 2f", "sub rsp, 128", "mov rdi, r12", "call {run}", "2:",
            run = sym run, inlateout("rax") libc::SYS_clone => thread, in("rdi") OWN_THREAD as u64,
            in("rsi") 0, in("r12") &raw mut work, lateout("rcx") _, lateout("r11") _);
    }
    // It is still counted as a thread for a moment after it has let this one go.
    let exists = |_: &usize| sys::send(thread as u64, 0).is_ok();
    (0..MAX_WAITS).take_while(exists).count();
    sys::change_signal_mask(libc::SIG_SETMASK, mask);
}
