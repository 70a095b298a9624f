//! The kernel's list of the process's mappings, and files as those show them.

use std::ffi::CString;
use std::ops::Range;

use analysis::reason::Reason;

use crate::os::file::{self, File};
use crate::os::sys;

/// By way of this thread, since the process's own list is empty once its first thread has ended.
pub fn read() -> Result<String, Reason> {
    file::read_text(c"/proc/thread-self/maps").map_err(|error| match error.0 {
        libc::EMFILE | libc::ENFILE => Reason::NoDescriptor,
        _ => Reason::NoProcMaps,
    })
}

/// The process's resident memory, in bytes. All are 0 if the kernel will not tell.
pub struct Resident {
    pub now: u64,
    pub peak: u64,
    pub in_files: u64,
}

impl Resident {
    pub fn read() -> Self {
        let status = file::read_text(c"/proc/thread-self/status").unwrap_or_default();
        let [now, peak, in_files] = ["VmRSS:", "VmHWM:", "RssFile:"].map(|name| {
            let value = status.lines().find_map(|line| line.strip_prefix(name));
            let kibibytes =
                value.and_then(|it| it.trim_end_matches("kB").trim().parse::<u64>().ok());
            kibibytes.unwrap_or(0) << 10
        });
        Self {
            now,
            peak,
            in_files,
        }
    }
}

/// One line of the list.
pub struct Mapping<'a> {
    pub range: Range<u64>,
    pub permissions: &'a str,
    pub offset: u64,
    pub inode: u64,
    pub path: &'a str,
}

impl<'a> Mapping<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let number = |text| u64::from_str_radix(text, 16).ok();
        let mut columns = line.splitn(6, ' ');
        let (start, end) = columns.next()?.split_once('-')?;
        let (permissions, offset) = (columns.next()?, number(columns.next()?)?);
        let inode = columns.nth(1)?.parse().ok()?;
        let path = columns.next().unwrap_or_default().trim_start();
        Some(Self {
            range: number(start)?..number(end)?,
            permissions,
            offset,
            inode,
            path: path.strip_suffix(" (deleted)").unwrap_or(path),
        })
    }
}

/// The readable mappings of one file, nearest first to one of them.
pub struct MappedFile<'a>(Vec<&'a Mapping<'a>>);

impl<'a> MappedFile<'a> {
    pub fn around(mapping: &Mapping, all: &'a [Mapping<'a>]) -> Self {
        let is_part = |other: &&Mapping| {
            (other.inode, other.path) == (mapping.inode, mapping.path)
                && other.permissions.starts_with('r')
        };
        let mut parts: Vec<_> = all.iter().filter(is_part).collect();
        parts.sort_by_key(|part| part.range.start.abs_diff(mapping.range.start));
        Self(parts)
    }

    /// Where in the file the byte at `address` is from.
    pub fn offset_at(&self, address: u64) -> Option<u64> {
        let part = self.0.iter().find(|part| part.range.contains(&address))?;
        Some(part.offset + (address - part.range.start))
    }

    /// From memory if it can be, since the path may no longer lead to the file.
    pub fn read(&self, offset: u64, len: usize) -> Option<Vec<u8>> {
        let in_memory = |part: &&Mapping| {
            let start = part
                .range
                .start
                .checked_add(offset.checked_sub(part.offset)?)?;
            let end = start
                .checked_add(len as u64)
                .filter(|&end| end <= part.range.end)?;
            // SAFETY: the kernel has just listed it, and modules go only under the lock.
            Some(unsafe { sys::memory(start..end) }.to_vec())
        };
        // A writable segment's last page ends in zeros, where the file has other bytes.
        let mut constant = self.0.iter().filter(|part| !part.permissions.contains('w'));
        constant.find_map(in_memory).or_else(|| {
            let (path, mut bytes) = (CString::new(self.0.first()?.path).ok()?, vec![0; len]);
            let read = || {
                Some(
                    File::open(&path, libc::O_RDONLY | libc::O_NONBLOCK)
                        .ok()?
                        .read_at(offset, &mut bytes),
                )
            };
            (file::with_descriptor(read)? == len).then_some(bytes)
        })
    }
}
