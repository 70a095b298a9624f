//! Whether the program that this one executes can have the runtime, and the copy that it loads.
//!
//! The process may have changed its root, its user or its limits since the launch. Where the loader
//! would not load the runtime, nothing would remove the launcher's variables either.

use std::ffi::{CStr, CString};
use std::fmt;

use crate::engine::Engine;
use crate::kernel::filters;
use crate::os::file::{self, File};
use crate::os::sys::{self, address_of};
use crate::program::{self, LEAST_LIMIT, Mapped, Unsupported};

/// The loader defines the versions of the glibc that it belongs to, and the runtime needs this one.
const LOADER: &CStr = c"/lib64/ld-linux-x86-64.so.2";
const NEEDED_VERSION: &[u8] = b"GLIBC_2.34\0";
/// How much of the runtime's file is resident at a time while it is copied.
const CHUNK: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Refusal {
    /// The kernel will refuse the file, as it does most of those that a search of PATH tries.
    Doomed,
    Unsupported(Unsupported),
    /// This program is a `ptrpress run` of its own.
    Launched,
    Filtered,
    OldLibc,
    Privileged,
    NoProc,
    LowLimit,
    NoImage,
    LongEnvironment,
}

impl Refusal {
    /// Unless the kernel has a handler for such a file, libc or the shell goes on to give it to `sh`.
    pub fn is_likely_to_fail(self) -> bool {
        self == Self::Unsupported(Unsupported::UnknownFormat)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Unsupported(cause) => return cause.fmt(out),
            Self::Doomed => "it cannot be executed",
            Self::Launched => "another `ptrpress run` starts it, with options of its own",
            Self::Filtered => "a seccomp filter forbids calls that loading the runtime takes",
            Self::OldLibc => "its glibc is older than 2.34",
            Self::Privileged => "the real and effective user or group differ",
            Self::NoProc => "/proc is not mounted",
            Self::LowLimit => "`ulimit -v` or `-d` leaves no room for the runtime",
            Self::NoImage => "the runtime cannot be put in a memfd",
            Self::LongEnvironment => {
                "its arguments and environment leave no room for the runtime's"
            }
        })
    }
}

/// A descriptor that survives `exec`, for a copy of the runtime, if the program at `path` can load it.
pub fn image_for(path: &CStr, engine: &Engine) -> Result<File, Refusal> {
    let require = |holds: bool, refusal| holds.then_some(()).ok_or(refusal);
    let mode = file::status_of(path, 0).map_or(0, |status| status.st_mode);
    let is_executable = mode & libc::S_IFMT == libc::S_IFREG && mode & 0o111 != 0;
    require(is_executable, Refusal::Doomed)?;
    require(filters::allow_handing_on(engine), Refusal::Filtered)?;
    program::check(path).map_err(Refusal::Unsupported)?;
    let is_recent = |loader: Mapped| memchr::memmem::find(loader.bytes(), NEEDED_VERSION).is_some();
    require(Mapped::open(LOADER).is_none_or(is_recent), Refusal::OldLibc)?;
    // SAFETY: these only return a number.
    let [user, effective_user, group, effective_group] = [
        libc::SYS_getuid,
        libc::SYS_geteuid,
        libc::SYS_getgid,
        libc::SYS_getegid,
    ]
    .map(|number| unsafe { sys::call(number, []) });
    let is_plain = (user, group) == (effective_user, effective_group);
    require(is_plain, Refusal::Privileged)?;
    let has_room =
        [libc::RLIMIT_AS, libc::RLIMIT_DATA].map(|it| sys::soft_limit(it) >= LEAST_LIMIT);
    require(has_room == [true; 2], Refusal::LowLimit)?;

    let copy = engine
        .image
        .as_deref()
        .and_then(copy)
        .ok_or(Refusal::NoImage)?;
    let name = CString::new(format!("/proc/self/fd/{}", copy.0)).expect("a number has no NUL");
    require(file::status_of(&name, 0).is_some(), Refusal::NoProc)?;
    Ok(copy)
}

fn copy(image: &[Mapped]) -> Option<File> {
    let parts = image.iter().map(Mapped::bytes);
    // Passing a limit on file sizes would raise SIGXFSZ.
    if parts.clone().map(<[u8]>::len).sum::<usize>() as u64 > sys::soft_limit(libc::RLIMIT_FSIZE) {
        return None;
    }
    let (name, flags) = (address_of(c"ptrpress"), libc::MFD_CLOEXEC.into());
    // SAFETY: the name is terminated.
    let created = File(unsafe { sys::attempt(libc::SYS_memfd_create, [name, flags]) }.ok()?);
    for chunk in parts.flat_map(|it| it.chunks(CHUNK)) {
        let written = file::write_all(created.0, chunk);
        // This process's peak RSS counts as the next program's.
        // SAFETY: the pages are unchanged ones of a file.
        unsafe { sys::advise(address_of(chunk), chunk.len() as u64, libc::MADV_DONTNEED) };
        written.ok()?;
    }
    program::move_high(created.0, libc::F_DUPFD).map(File)
}
