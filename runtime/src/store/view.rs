//! Some of the memory of a view, which grows at its end and is given up from either.

use std::sync::atomic::Ordering::Relaxed;

use crate::os::room;
use crate::os::sys::{self, Errno, HUGE_PAGE};
use crate::policy::memory::{HUGE_FROM, POPULATE_FROM};

#[derive(Clone, Copy)]
pub struct View {
    pub start: u64,
    pub end: u64,
}

impl View {
    pub fn empty(start: u64) -> Self {
        Self { start, end: start }
    }

    pub fn len(self) -> u64 {
        self.end - self.start
    }

    /// Maps at least up to `end`, and returns what that has added.
    pub fn map_to(&mut self, end: u64) -> Result<Self, Errno> {
        let added = Self {
            start: self.end,
            end: sys::page_up(end).max(self.end),
        };
        sys::map_at(added.start, added.len(), sys::READ_WRITE)?;
        self.end = added.end;
        Ok(added)
    }

    /// Like [`Self::map_to`], with huge pages once it is large.
    fn grow_to(&mut self, end: u64) -> Result<(), Errno> {
        let added = self.map_to(end)?;
        if self.len() >= HUGE_FROM || added.len() >= HUGE_PAGE {
            added.advise(libc::MADV_HUGEPAGE);
        }
        if self.len() >= HUGE_FROM && (1..HUGE_FROM).contains(&(added.start - self.start)) {
            // The oldest objects are often the hottest: they are the top of the tree. With the
            // same advice the two parts become one mapping, and a huge page can span their seam.
            self.advise(libc::MADV_HUGEPAGE);
            Self {
                start: self.start,
                end: added.start.next_multiple_of(HUGE_PAGE).min(self.end),
            }
            .advise(libc::MADV_COLLAPSE);
        }
        Ok(())
    }

    /// Like [`Self::grow_to`], for memory that is about to be used.
    pub fn grow_eagerly_to(&mut self, end: u64) -> Result<(), Errno> {
        let start = self.end;
        self.grow_to(end)?;
        let added = Self {
            start,
            end: self.end,
        };
        if !(1..HUGE_PAGE).contains(&added.len()) {
            return Ok(());
        }
        if self.len() >= HUGE_FROM && end.is_multiple_of(HUGE_PAGE) {
            // This completes a huge page that was begun in small steps. Small pages for the rest would only be copied.
            let start = end - HUGE_PAGE;
            Self { start, end }.advise(libc::MADV_COLLAPSE);
        } else if self.len() >= POPULATE_FROM {
            added.advise(libc::MADV_POPULATE_WRITE);
        }
        Ok(())
    }

    pub fn advise(self, advice: libc::c_int) {
        // SAFETY: no advice that is given here discards anything.
        unsafe { sys::advise(self.start, self.len(), advice) };
    }

    pub fn protect(self, protection: libc::c_int) -> Result<(), Errno> {
        // SAFETY: a fault on a view waits for the lock and tries again.
        unsafe { sys::protect(self.start, self.len(), protection) }
    }

    /// Gives `other`, which is as long and is not mapped, these pages without copying them.
    pub fn move_into(self, other: Self) -> Result<(), Errno> {
        let (len, flags) = (
            self.len(),
            (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as u64,
        );
        // SAFETY: nothing uses either yet.
        unsafe { sys::attempt(libc::SYS_mremap, [self.start, len, len, flags, other.start]) }
            .map(drop)
    }

    /// Lets this, which is still untouched, become one mapping with `other` once the space between them is filled.
    /// Both must have been advised to have huge pages, and nothing may be looking between them.
    ///
    /// A huge page lies within one mapping, and the kernel merges two only if their pages have one `anon_vma`. A
    /// mapping gets its own at its first fault, unless it has been part of one that has one.
    pub fn relate_to(self, other: Self) {
        let mut gap = Self::empty(self.end.min(other.end));
        if !room::LOCKED.load(Relaxed) && gap.map_to(self.start.max(other.start)).is_ok() {
            gap.advise(libc::MADV_HUGEPAGE);
            gap.drop_below(gap.end);
        }
    }

    /// Makes huge pages of those that this has completed. The kernel passes over any that is partly unmapped.
    pub fn collapse_around(self) {
        let (start, end) = (
            self.start & !(HUGE_PAGE - 1),
            self.end.next_multiple_of(HUGE_PAGE),
        );
        Self { start, end }.advise(libc::MADV_COLLAPSE);
    }

    /// # Safety
    /// Nothing may need the contents.
    pub unsafe fn discard(self, has_huge_pages: bool) {
        // khugepaged would fill the hole again, to make a huge page of what is left beside it.
        for edge in [self.start, self.end] {
            let start = edge & !(HUGE_PAGE - 1);
            if has_huge_pages && start != edge {
                let end = start + HUGE_PAGE;
                Self { start, end }.advise(libc::MADV_NOHUGEPAGE);
            }
        }
        // SAFETY: the caller's.
        unsafe { sys::advise(self.start, self.len(), libc::MADV_DONTNEED) };
    }

    /// Maps at least up to `end`, and stays one mapping.
    pub fn stretch_to(&mut self, end: u64) -> Result<(), Errno> {
        let len = sys::page_up(end).max(self.end) - self.start;
        if self.len() == 0 {
            sys::map_at(self.start, len, sys::READ_WRITE)?;
        } else if len > self.len() {
            // SAFETY: the mapping stays where it is, and replaces nothing.
            unsafe { sys::attempt(libc::SYS_mremap, [self.start, self.len(), len, 0]) }?;
        }
        self.end = self.start + len;
        Ok(())
    }

    /// Unmaps the whole pages above `address`.
    pub fn drop_above(&mut self, address: u64) {
        let start = sys::page_up(address).clamp(self.start, self.end);
        Self { start, ..*self }.drop_below(self.end);
        self.end = start;
    }

    /// Unmaps the whole pages below `address`.
    pub fn drop_below(&mut self, address: u64) {
        let end = sys::page_down(address).clamp(self.start, self.end);
        if end > self.start {
            // SAFETY: as for `protect`.
            unsafe { sys::unmap(self.start, end - self.start) };
        }
        self.start = end;
    }
}
