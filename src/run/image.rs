//! The file that the loader preloads the runtime from.
//!
//! A copy in the cache takes a launch no time, and all processes share its pages. Otherwise each launch fills a memfd.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};

use nix::libc;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::statfs::{self, FsType};
use nix::sys::statvfs::FsFlags;
use runtime::program;

use super::confinement;
use crate::cache::Entry;

/// The runtime, as a shared object.
pub static RUNTIME: &[u8] = include_bytes!(env!("PTRPRESS_RUNTIME"));

const PAGE: usize = 4096;
const HUGE_PAGE: usize = 2 << 20;
/// How much of the runtime is resident at a time while it is copied.
const CHUNK: usize = 256 << 10;

/// On these a file that is mapped outlasts its deletion, which one on a network need not.
const LOCAL_FILE_SYSTEMS: [FsType; 7] = [
    statfs::BTRFS_SUPER_MAGIC,
    statfs::EXT4_SUPER_MAGIC,
    statfs::F2FS_SUPER_MAGIC,
    statfs::OVERLAYFS_SUPER_MAGIC,
    statfs::TMPFS_MAGIC,
    statfs::XFS_SUPER_MAGIC,
    // ZFS, which the kernel's headers do not have.
    FsType(0x2fc1_2fc1),
];

/// Descriptors that survive `exec`, for the runtime and for the `plan`.
pub fn open(plan: Option<String>) -> io::Result<(u64, Option<u64>)> {
    let runtime = cached().map_or_else(copied, Ok)?;
    let plan = plan.map(|plan| {
        let mut file = memfd()?;
        file.write_all(plan.as_bytes())?;
        inherit(file)
    });
    Ok((inherit(runtime)?, plan.transpose()?))
}

fn inherit(file: File) -> io::Result<u64> {
    program::move_high(file.as_raw_fd() as u64, libc::F_DUPFD)
        .ok_or_else(|| io::Error::other("no descriptor is free"))
}

fn cached() -> Option<File> {
    // A program that may not map the file would start with the loader's complaint, and without the runtime.
    (!confinement::is_filtered() && !confinement::is_labelled()).then_some(())?;
    let key = format!(
        "{} {}",
        env!("PTRPRESS_RUNTIME_HASH"),
        nix::unistd::geteuid()
    );
    let entry = Entry::new("runtime", key.as_bytes());
    let file = entry.open_frozen(RUNTIME.len()).or_else(|| {
        // The page cache keeps what one call writes in one folio, and a fault maps all of that.
        entry.write_frozen(|file| fill(file, PAGE));
        entry.open_frozen(RUNTIME.len())
    })?;
    let mount = statfs::fstatfs(&file).ok()?;
    let is_local = LOCAL_FILE_SYSTEMS.contains(&mount.filesystem_type());
    (is_local && !mount.flags().contains(FsFlags::ST_NOEXEC)).then_some(file)
}

fn memfd() -> io::Result<File> {
    Ok(memfd_create(c"ptrpress", MFdFlags::MFD_CLOEXEC)?.into())
}

fn copied() -> io::Result<File> {
    let mut file = memfd()?;
    file.set_len(RUNTIME.len() as u64)?;
    start_with_huge_page(file.as_raw_fd());
    fill(&mut file, CHUNK)?;
    Ok(file)
}

fn fill(file: &mut File, at_once: usize) -> io::Result<()> {
    for chunk in RUNTIME.chunks(CHUNK) {
        chunk
            .chunks(at_once)
            .try_for_each(|it| file.write_all(it))?;
        release(chunk.as_ptr_range());
    }
    Ok(())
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
