//! The memfd that the loader preloads the runtime from.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};

use nix::libc;
use nix::sys::memfd::{MFdFlags, memfd_create};
use runtime::program;

/// The runtime, as a shared object.
pub static RUNTIME: &[u8] = include_bytes!(env!("PTRPRESS_RUNTIME"));

const PAGE: usize = 4096;
const HUGE_PAGE: usize = 2 << 20;

/// A descriptor that survives `exec`, for the runtime followed by `plan`.
pub fn create(plan: &[u8]) -> io::Result<u64> {
    let mut file = File::from(memfd_create(c"ptrpress", MFdFlags::MFD_CLOEXEC)?);
    file.set_len((RUNTIME.len() + plan.len()) as u64)?;
    release(&raw const __executable_start..&raw const etext);
    start_with_huge_page(file.as_raw_fd());
    for chunk in RUNTIME.chunks(256 << 10) {
        file.write_all(chunk)?;
        release(chunk.as_ptr_range());
    }
    file.write_all(plan)?;
    program::move_high(file.as_raw_fd() as u64, libc::F_DUPFD)
        .ok_or_else(|| io::Error::other("no descriptor is free"))
}

unsafe extern "C" {
    /// The linker's names for the ends of the executable's code and what lies before it.
    static __executable_start: u8;
    static etext: u8;
}

/// The launcher's peak RSS counts as the program's, so `constant`'s pages make room for the next.
fn release(constant: Range<*const u8>) {
    let start = constant.start.addr().next_multiple_of(PAGE);
    let len = constant.end.addr().saturating_sub(start) / PAGE * PAGE;
    // SAFETY: read-only pages of the executable, which come back from its file.
    unsafe { libc::madvise(start as *mut libc::c_void, len, libc::MADV_DONTNEED) };
}

/// Getting and freeing the file's pages one by one is a quarter of a launch. `MADV_COLLAPSE` makes
/// them one page whatever `shmem_enabled` says, short of `deny`; where it fails, nothing is lost.
fn start_with_huge_page(fd: RawFd) {
    // The address must be aligned, and the kernel never picks one as low as this by itself.
    let address = (1usize << 40) as *mut libc::c_void;
    let flags = libc::MAP_SHARED | libc::MAP_FIXED_NOREPLACE;
    // SAFETY: a new mapping that replaces none, and that nothing reads or writes.
    unsafe {
        let mapped = libc::mmap(address, HUGE_PAGE, libc::PROT_READ, flags, fd, 0);
        if mapped != libc::MAP_FAILED {
            // A range without a single page is not collapsed.
            libc::madvise(mapped, PAGE, libc::MADV_POPULATE_READ);
            libc::madvise(mapped, HUGE_PAGE, libc::MADV_COLLAPSE);
            libc::munmap(mapped, HUGE_PAGE);
        }
    }
}
