//! Which of the process's pages exist, so that looking at the program's memory need add none.
//!
//! `mincore` would tell, but systemd's `@system-service` forbids it.

use std::ops::Range;

use crate::file::File;
use crate::sys::{self, PAGE};

/// An entry's bits for "present" and "swapped": Documentation/admin-guide/mm/pagemap.rst.
const POPULATED: u64 = 0b11 << 62;
/// One page table's worth, which is as far as the kernel maps pages around a fault.
const WINDOW: usize = 512;

pub struct Pages(File);

impl Pages {
    pub fn open() -> Option<Self> {
        File::open(c"/proc/thread-self/pagemap", libc::O_RDONLY).map(Self)
    }

    /// For each page from the one at `start`. One that the kernel does not describe is not populated.
    fn populated<const N: usize>(&self, start: u64) -> [bool; N] {
        let mut entries = [[0; 8]; N];
        self.0.read_at(start / PAGE * 8, entries.as_flattened_mut());
        entries.map(|entry| u64::from_le_bytes(entry) & POPULATED != 0)
    }

    pub fn is_populated(&self, address: u64) -> bool {
        self.populated::<1>(address)[0]
    }
}

/// The pages of a file's mapping that are not resident, and are made so again when this is dropped.
pub struct Absent(Vec<Range<u64>>);

impl Absent {
    /// # Safety
    /// Nothing may write to `range` while the result lives.
    pub unsafe fn in_range(range: Range<u64>) -> Self {
        let mut runs: Vec<Range<u64>> = Vec::new();
        let Some(pages) = Pages::open() else {
            return Self(runs);
        };
        for start in (sys::page_down(range.start)..range.end).step_by(WINDOW * PAGE as usize) {
            let window = (start..range.end).step_by(PAGE as usize);
            for (page, _) in window
                .zip(pages.populated::<WINDOW>(start))
                .filter(|it| !it.1)
            {
                match runs.last_mut().filter(|run| run.end == page) {
                    Some(run) => run.end += PAGE,
                    None => runs.push(page..page + PAGE),
                }
            }
        }
        Self(runs)
    }
}

impl Drop for Absent {
    fn drop(&mut self) {
        for run in &self.0 {
            // SAFETY: a page that was not there has nothing but what its file has.
            unsafe { sys::advise(run.start, run.end - run.start, libc::MADV_DONTNEED) };
        }
    }
}
