//! The runtime's own memory, apart from the program's.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::Relaxed;

use super::phase::SEALED;
use super::{room, sys};

/// Larger blocks are mapped one by one, so that freeing them lowers the RSS.
const LARGEST_BLOCK: usize = 128 << 10;
const CLASSES: usize = class_of_size(LARGEST_BLOCK).0 + 1;
const CHUNK: u64 = 512 << 10;
/// But for its first step, a chunk gets memory by this much at a time. The decoder's tables alone would take 100 faults.
const STEP: u64 = 64 << 10;

/// Free lists of blocks in four sizes for each power of two.
pub struct OwnHeap(UnsafeCell<Lists>);

struct Lists {
    free: [u64; CLASSES],
    next: u64,
    end: u64,
}

// SAFETY: only the holder of the engine's lock allocates.
unsafe impl Sync for OwnHeap {}

impl OwnHeap {
    pub const fn new() -> Self {
        Self(UnsafeCell::new(Lists {
            free: [0; CLASSES],
            next: 0,
            end: 0,
        }))
    }
}

impl Default for OwnHeap {
    fn default() -> Self {
        Self::new()
    }
}

/// A class, and the size of its blocks. That is a multiple of each power of two that divides `size`.
const fn class_of_size(size: usize) -> (usize, usize) {
    let last = size.saturating_sub(1);
    let step = (last | 64).ilog2() as usize - 2;
    let steps = last >> step;
    (4 * (step - 4) + steps, (steps + 1) << step)
}

fn class_of(layout: Layout) -> (usize, usize) {
    class_of_size(layout.pad_to_align().size())
}

// SAFETY: a block is on at most one list, and is as aligned as its size, up to a cache line, which is
// the most that any type here asks for.
unsafe impl GlobalAlloc for OwnHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: see `Sync`.
        let lists = unsafe { &mut *self.0.get() };
        let (class, size) = class_of(layout);
        let block = match lists.free.get_mut(class) {
            None => room::map(layout.size() as u64),
            Some(0) => lists.carve(size as u64),
            // SAFETY: a listed block starts with the link that `dealloc` wrote.
            Some(head) => std::mem::replace(head, unsafe { *(*head as *const u64) }),
        };
        block as *mut u8
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: see `Sync`; the block is ours again, and holds a link.
        unsafe {
            match (*self.0.get()).free.get_mut(class_of(layout).0) {
                None => sys::unmap(block as u64, layout.size() as u64),
                Some(head) => *block.cast::<u64>() = std::mem::replace(head, block as u64),
            }
        }
    }
}

impl Lists {
    fn carve(&mut self, size: u64) -> u64 {
        let mut block = self
            .next
            .next_multiple_of(1 << size.trailing_zeros().min(6));
        if block + size > self.end {
            block = room::map(CHUNK);
            self.end = block + CHUNK;
        }
        self.next = block + size;
        let steps_left = |address| (self.end - address) / STEP;
        if steps_left(block + 1) != steps_left(self.next) && !SEALED.load(Relaxed) {
            let start = sys::page_down(self.next);
            let end = self.end - steps_left(self.next) * STEP;
            // SAFETY: this advice changes no contents.
            unsafe { sys::advise(start, end - start, libc::MADV_POPULATE_WRITE) };
        }
        block
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_class_has_one_size_that_holds_and_aligns_its_blocks() {
        let mut sizes = [0; CLASSES];
        for size in 1..=LARGEST_BLOCK {
            let (class, bytes) = class_of_size(size);
            assert!((size..size + 16.max(size / 4 + 1)).contains(&bytes));
            assert!(bytes.trailing_zeros() >= size.trailing_zeros().max(4));
            assert!([0, bytes].contains(&std::mem::replace(&mut sizes[class], bytes)));
        }
        assert_eq!(class_of_size(LARGEST_BLOCK + 1).0, CLASSES);
    }
}
