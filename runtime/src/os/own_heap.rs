//! The runtime's own memory, apart from the program's.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::UnsafeCell;

use super::{room, sys};

/// Larger blocks are mapped one by one, so that freeing them lowers the RSS.
const LARGEST_CLASS: u32 = 17;
const CHUNK: u64 = 512 << 10;

/// Free lists of blocks whose sizes are powers of two.
#[derive(Default)]
pub struct OwnHeap(UnsafeCell<Lists>);

#[derive(Default)]
struct Lists {
    free: [u64; LARGEST_CLASS as usize + 1],
    next: u64,
    end: u64,
}

// SAFETY: only the holder of the engine's lock allocates.
unsafe impl Sync for OwnHeap {}

impl OwnHeap {
    pub const fn new() -> Self {
        Self(UnsafeCell::new(Lists {
            free: [0; LARGEST_CLASS as usize + 1],
            next: 0,
            end: 0,
        }))
    }
}

fn class_of(layout: Layout) -> usize {
    layout
        .size()
        .max(layout.align())
        .max(16)
        .next_power_of_two()
        .ilog2() as usize
}

// SAFETY: a block is on at most one list, and is aligned to its size up to a cache line, which is
// the most that any type here asks for.
unsafe impl GlobalAlloc for OwnHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: see `Sync`.
        let lists = unsafe { &mut *self.0.get() };
        let class = class_of(layout);
        let block = match lists.free.get_mut(class) {
            None => room::map(layout.size() as u64),
            Some(0) => lists.carve(1 << class),
            // SAFETY: a listed block starts with the link that `dealloc` wrote.
            Some(head) => std::mem::replace(head, unsafe { *(*head as *const u64) }),
        };
        block as *mut u8
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: see `Sync`; the block is ours again, and holds a link.
        unsafe {
            match (*self.0.get()).free.get_mut(class_of(layout)) {
                None => sys::unmap(block as u64, layout.size() as u64),
                Some(head) => *block.cast::<u64>() = std::mem::replace(head, block as u64),
            }
        }
    }
}

impl Lists {
    fn carve(&mut self, size: u64) -> u64 {
        let mut block = self.next.next_multiple_of(size.min(64));
        if block + size > self.end {
            block = room::map(CHUNK);
            // The decoder's tables fill the first chunk, and one call beats a fault for each page.
            if self.end == 0 {
                // SAFETY: this advice changes no contents.
                unsafe { sys::advise(block, CHUNK, libc::MADV_POPULATE_WRITE) };
            }
            self.end = block + CHUNK;
        }
        self.next = block + size;
        block
    }
}
