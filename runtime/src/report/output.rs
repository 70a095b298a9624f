//! Where reports go: standard error, and files that are replaced whole. The program may be in the middle
//! of its work, so it must not be sent a signal, nor find our text in a file of its own.

use std::ffi::{CStr, CString};

use crate::host::signals;
use crate::os::file::{self, File};
use crate::os::sys::{self, Errno};
use crate::program;

/// With fewer, the program may miss the one that `-v` would keep.
const PLENTY_OF_DESCRIPTORS: u64 = 64;

/// The standard error that the process started with.
#[derive(Default)]
pub struct Diagnostics {
    identity: Option<(u64, u64)>,
    /// Many programs close the original before they exit.
    copy: Option<u64>,
}

fn identity(descriptor: u64) -> Option<(u64, u64)> {
    file::status(descriptor).map(|status| (status.st_dev, status.st_ino))
}

impl Diagnostics {
    pub fn new(keeps_copy: bool) -> Self {
        let keeps = keeps_copy && sys::soft_limit(libc::RLIMIT_NOFILE) >= PLENTY_OF_DESCRIPTORS;
        let copy = || program::move_high(2, libc::F_DUPFD_CLOEXEC);
        Self {
            identity: identity(2),
            copy: keeps.then(copy).flatten(),
        }
    }

    /// Says nothing once the program has closed it, since the number may be a file's or a client's by then.
    pub fn say(&self, text: &str) {
        let is_same = |it: &u64| self.identity.is_some() && identity(*it) == self.identity;
        if let Some(descriptor) = self.copy.into_iter().chain([2]).find(is_same) {
            _ = write_quietly(descriptor, text.as_bytes());
        }
    }
}

/// A write that fails may raise a signal, which is blocked now and would reach the program afterwards.
fn write_quietly(descriptor: u64, bytes: &[u8]) -> Result<(), Errno> {
    let mut pending = 0u64;
    // SAFETY: fills a local.
    unsafe {
        sys::call(
            libc::SYS_rt_sigpending,
            [sys::address_of(&raw mut pending), 8],
        )
    };
    file::write_all(descriptor, bytes).inspect_err(|error| {
        let signal = match error.0 {
            libc::EPIPE => libc::SIGPIPE,
            libc::EFBIG => libc::SIGXFSZ,
            _ => return,
        };
        if pending & signals::bit(signal) == 0 {
            discard(signal);
        }
    })
}

/// To ignore a signal, however briefly, discards it where it is pending.
fn discard(signal: libc::c_int) {
    let mut action = [libc::SIG_IGN as u64, 0, 0, 0];
    for _ in 0..2 {
        let new = action;
        let (new, old) = (sys::address_of(&new), sys::address_of(&raw mut action));
        // SAFETY: both have the layout of the kernel's sigaction, and the second call undoes the first.
        unsafe { sys::call(libc::SYS_rt_sigaction, [signal as u64, new, old, 8]) };
    }
}

pub fn with_suffix(path: &CStr, suffix: &str) -> CString {
    CString::new([path.to_bytes(), suffix.as_bytes()].concat()).expect("a suffix has no NUL")
}

/// Whether it is anything but a regular file, such as a pipe or a link to one.
pub fn is_stream(path: &CStr) -> bool {
    let existing = file::status_of(path, libc::AT_SYMLINK_NOFOLLOW);
    existing.is_some_and(|status| status.st_mode & libc::S_IFMT != libc::S_IFREG)
}

pub fn write(path: &CStr, flags: libc::c_int, bytes: &[u8]) -> Result<(), Errno> {
    let flags = libc::O_WRONLY | libc::O_CREAT | flags;
    file::with_descriptor(|| write_quietly(File::open(path, flags)?.0, bytes))
}

/// Replaces a regular file whole, and writes to a stream.
pub fn replace(path: &CStr, bytes: &[u8]) -> Result<(), Errno> {
    if is_stream(path) {
        return write(path, libc::O_TRUNC, bytes);
    }
    let partial = with_suffix(path, &format!(".{}.partial", sys::process_id()));
    let paths = [sys::address_of(partial.as_ptr()), sys::address_of(path)];
    // SAFETY: both paths are terminated.
    let renamed = write(&partial, libc::O_TRUNC | libc::O_NOFOLLOW, bytes)
        .and_then(|()| unsafe { sys::attempt(libc::SYS_rename, paths) });
    if renamed.is_err() {
        // SAFETY: as above.
        unsafe { sys::call(libc::SYS_unlink, paths) };
    }
    renamed.map(drop)
}
