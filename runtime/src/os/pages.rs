//! Which of the process's pages exist, so that looking at the program's memory need add none.
//!
//! `mincore` would tell, but systemd's `@system-service` forbids it.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::file::File;
use super::sys::{self, HUGE_PAGE, PAGE};

/// Bits of an entry, from Documentation/admin-guide/mm/pagemap.rst.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FROM_FILE: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;

/// The kernel maps a window of a file's pages for a fault in it: `fault_around_bytes`.
pub const WINDOW: u64 = 16 * PAGE;
/// It may map more where the file has large folios, but never beyond one page table's span.
const SPAN_PAGES: usize = (HUGE_PAGE / PAGE) as usize;
/// A small program's code is read without any bookkeeping.
const FREE_WINDOWS: usize = 12;
/// The most windows that stay resident only because the runtime has read them.
const MAX_BORROWED: usize = 8;

pub struct Pages(File);

impl Pages {
    pub fn open() -> Option<Self> {
        File::open(c"/proc/thread-self/pagemap", libc::O_RDONLY)
            .map(Self)
            .ok()
    }

    /// For each page from the one at `start`, whether it has any of these `flags`.
    fn having<const N: usize>(&self, start: u64, flags: u64) -> [bool; N] {
        let mut entries = [[0; 8]; N];
        self.0.read_at(start / PAGE * 8, entries.as_flattened_mut());
        entries.map(|entry| u64::from_le_bytes(entry) & flags != 0)
    }

    pub fn resident_bytes(&self, range: Range<u64>) -> u64 {
        let spans = range.clone().step_by(HUGE_PAGE as usize);
        let pages = spans.flat_map(|start| self.having::<SPAN_PAGES>(start, PRESENT));
        pages
            .take(((range.end - range.start) / PAGE) as usize)
            .map(|it| u64::from(it) * PAGE)
            .sum()
    }

    /// Whether the kernel really tells. One that answers with zeros would have every page pass for untouched.
    pub fn open_if_truthful() -> Option<Self> {
        let here = std::hint::black_box(0u8);
        Self::open().filter(|pages| pages.is_populated(sys::address_of(&here)))
    }

    /// The parts of `range` that have been touched. A page that cannot be asked about counts as one.
    pub fn touched(&self, range: Range<u64>) -> Vec<Range<u64>> {
        self.runs(range, PRESENT | SWAPPED)
    }

    /// Those that have memory of their own, which a page that has only been read has not.
    pub fn written(&self, range: Range<u64>) -> Vec<Range<u64>> {
        self.runs(range, EXCLUSIVE | SWAPPED)
    }

    fn runs(&self, range: Range<u64>, flags: u64) -> Vec<Range<u64>> {
        let (mut runs, mut entries) = (Vec::<Range<u64>>::new(), vec![[0; 8]; SPAN_PAGES]);
        for start in (sys::page_down(range.start)..range.end).step_by(HUGE_PAGE as usize) {
            let entries =
                &mut entries[..SPAN_PAGES.min((range.end - start).div_ceil(PAGE) as usize)];
            let bytes = entries.as_flattened_mut();
            let read = self.0.read_at(start / PAGE * 8, bytes);
            bytes[read..].fill(!0);
            let pages = (start..).step_by(PAGE as usize).zip(entries);
            for (page, _) in pages.filter(|it| u64::from_le_bytes(*it.1) & flags != 0) {
                match runs.last_mut().filter(|run| run.end == page) {
                    Some(run) => run.end += PAGE,
                    None => runs.push(page..page + PAGE),
                }
            }
        }
        runs
    }

    pub fn is_shared(&self, address: u64) -> bool {
        self.having::<1>(address, PRESENT)[0] && !self.having::<1>(address, EXCLUSIVE)[0]
    }

    pub fn is_populated(&self, address: u64) -> bool {
        self.having::<1>(address, PRESENT | SWAPPED)[0]
    }
}

/// Whether nearly every page of `range` holds anything but zeros, going by a sample. In a huge page, nothing else
/// tells which parts have been used. The kernel does the reading, since the program may have protected some.
pub fn is_mostly_written(range: Range<u64>) -> bool {
    /// In pages. A prime, which no size of blocks keeps in step with.
    const STEP: usize = 31;
    let (Ok(memory), mut bytes) = (
        File::open(c"/proc/thread-self/mem", libc::O_RDONLY),
        [0; PAGE as usize],
    ) else {
        return false;
    };
    let is_blank =
        |&page: &u64| memory.read_at(page, &mut bytes) == 0 || bytes.iter().all(|&it| it == 0);
    range.step_by(STEP * PAGE as usize).filter(is_blank).count() <= 1
}

/// The pages of modules that the runtime has made resident by reading code or unwind tables. It
/// gives them back, since a large program runs little of what the runtime looks at.
#[derive(Default)]
pub struct Visits {
    last_window: Cell<u64>,
    state: RefCell<Borrowed>,
}

#[derive(Default)]
struct Borrowed {
    /// Those that were resident anyway, and those that were not.
    resident_windows: FxHashSet<u64>,
    windows: Vec<u64>,
    /// By a segment's part of a span: which of its pages were absent before the first visit.
    absent: FxHashMap<u64, Vec<bool>>,
}

impl Visits {
    /// Must come before `range` is read, which is in the read-only `segment`.
    #[inline]
    pub fn announce(&self, range: Range<u64>, segment: &Range<u64>) {
        let (first, last) = (range.start / WINDOW, range.end / WINDOW);
        if self.last_window.replace(last) != first || first != last {
            let state = &mut *self.state.borrow_mut();
            if state.windows.len() > MAX_BORROWED {
                state.give_back();
            }
            (first..=last).for_each(|window| state.visit(window * WINDOW, segment));
        }
    }

    /// Like [`Self::announce`], for a table of which a search reads little.
    pub fn announce_search(&self, table: Range<u64>, segment: &Range<u64>) {
        let state = &mut *self.state.borrow_mut();
        if state.resident_windows.len() >= FREE_WINDOWS {
            for span in table.start / HUGE_PAGE..=table.end / HUGE_PAGE {
                state.absent_around(span * HUGE_PAGE, segment);
            }
        }
    }

    /// Must come before any module is unmapped.
    pub fn give_back(&self) {
        self.last_window.set(0);
        self.state.borrow_mut().give_back();
    }
}

impl Borrowed {
    fn visit(&mut self, window: u64, segment: &Range<u64>) {
        if self.resident_windows.contains(&window) || self.windows.contains(&window) {
            return;
        }
        let is_borrowed = self.resident_windows.len() >= FREE_WINDOWS && {
            let (start, absent) = self.absent_around(window, segment);
            let pages = (start..).step_by(PAGE as usize).zip(absent);
            pages
                .filter(|it| it.0 / WINDOW == window / WINDOW)
                .any(|it| *it.1)
        };
        if is_borrowed {
            self.windows.push(window);
        } else {
            self.resident_windows.insert(window);
        }
    }

    fn absent_around(&mut self, address: u64, segment: &Range<u64>) -> (u64, &[bool]) {
        let span = address / HUGE_PAGE * HUGE_PAGE;
        let (start, end) = (
            span.max(sys::page_up(segment.start)),
            (span + HUGE_PAGE).min(sys::page_down(segment.end)),
        );
        let absent = self.absent.entry(start).or_insert_with(|| {
            let populated =
                Pages::open().map(|it| it.having::<SPAN_PAGES>(start, PRESENT | SWAPPED));
            let count = (end.saturating_sub(start) / PAGE) as usize;
            populated
                .into_iter()
                .flatten()
                .take(count)
                .map(|it| !it)
                .collect()
        });
        (start, absent)
    }

    fn give_back(&mut self) {
        self.windows.clear();
        let absent = std::mem::take(&mut self.absent);
        let Some(pages) = (!absent.is_empty()).then(Pages::open).flatten() else {
            return;
        };
        for (mut start, absent) in absent {
            // A page that has been patched since is no longer the file's.
            let from_file = pages.having::<SPAN_PAGES>(start, FROM_FILE);
            let borrowed: Vec<bool> = absent.iter().zip(from_file).map(|(a, b)| a & b).collect();
            for run in borrowed.chunk_by(|a, b| a == b) {
                let len = run.len() as u64 * PAGE;
                if run[0] {
                    // SAFETY: these come back from their file as they are, and nothing can write to them.
                    unsafe { sys::advise(start, len, libc::MADV_DONTNEED) };
                }
                start += len;
            }
        }
    }
}
