//! Which of the allocations that are too large for objects become blocks of cells.

use crate::os::sys::PAGE;

/// No more pools of blocks than this are made, so that objects keep theirs.
pub const MOST_POOLS: usize = 96;
/// A site that has had this many pools on trial gets no more.
pub const MOST_TRIALS: u32 = 4;
/// A block on trial is closed again after this many faults, and stays open after that many.
pub const FAULTS_IN_A_ROUND: u32 = 16;
pub const MOST_FAULTS: u32 = 1024;
/// A verdict rests on at least this many pages, and on more until they have this many words that are not zero.
pub const SAMPLE_PAGES: std::ops::RangeInclusive<usize> = 8..=256;
pub const SAMPLE_WORDS: usize = 1024;
/// A site is left alone once this many looks at its blocks have shown too little.
pub const MOST_LOOKS: u32 = 12;
/// A copy of fewer bytes is left to libc.
pub const BULK_FROM: u64 = 1 << 10;
/// A system call gets a copy of a buffer in a block up to this size. A larger one is held wide.
pub const COPIED_UP_TO: u64 = 2 * PAGE;

/// What a comparison in a sort has measured to cost beyond glibc's.
pub const COMPARISON_SECONDS: f64 = 6e-9;

/// The sizes that decide, which follow the user's threshold.
#[derive(Clone, Copy)]
pub struct Sizes {
    /// A block of this size is judged by itself, and smaller ones by their site's earlier blocks.
    pub large: u64,
    /// The user wants small pools compressed too, so every block is noted until its site has been judged.
    pub is_eager: bool,
}

impl Sizes {
    pub fn new(threshold: u64) -> Self {
        let large = threshold.clamp(64 << 10, 1 << 32);
        let is_eager = threshold < large;
        Self { large, is_eager }
    }

    /// A site earns a pool by adding about this much to the heap.
    pub fn earned(self) -> u64 {
        if self.is_eager { 0 } else { self.large / 16 }
    }

    /// What a fault opens of a block on trial, so that a round has the threshold's worth.
    pub fn opened(self) -> u64 {
        self.large / u64::from(FAULTS_IN_A_ROUND) / PAGE * PAGE
    }

    /// A block on trial is judged once this much of it has been touched.
    pub fn telling(self) -> u64 {
        self.large / 3
    }

    /// Whether `realloc` may copy a block of glibc's into a pool, where glibc would only move its pages.
    pub fn affords_copy(self, bytes: u64) -> bool {
        bytes <= 2 * self.large
    }
}

/// How much a heap of this size grows until the next block is noted. Growth is all that counts, so a site
/// that frees what it allocates is seldom seen, and the notes cost next to nothing.
pub fn sampling_interval(heap: u64) -> u64 {
    (heap / 32).max(32 << 10)
}

/// The same after a heap has shrunk to this size.
pub fn longest_interval(heap: u64) -> u64 {
    (heap / 16).max(1 << 20)
}

/// Whether the blocks that have been noted are enough to judge their site by. Each of the `looks` that have shown too
/// little asks for one more, or small blocks that are mostly zeros would never tell.
pub fn are_telling(blocks: usize, their_bytes: u64, looks: u32) -> bool {
    blocks >= 3 + looks as usize || their_bytes >= 128 << 10
}

/// Whether blocks are used so fully that huge pages would waste little.
pub fn is_dense(touched_bytes: u64, spanned_bytes: u64) -> bool {
    4 * touched_bytes >= 3 * spanned_bytes
}

/// A block of glibc's is followed by one with huge pages only from this size on, so that the last of them, which
/// is half empty on average, is a small part.
pub const SUCCEEDED_FROM: u64 = 12 << 20;

/// Whether a block is the next in a series that grows by a factor, as those of arrays, buffers and arenas do.
pub fn is_successor(earlier_bytes: u64, bytes: u64) -> bool {
    earlier_bytes >= SUCCEEDED_FROM
        && (5 * earlier_bytes / 4..=5 * earlier_bytes / 2).contains(&bytes)
}

pub fn is_full(touched_bytes: u64, bytes: u64) -> bool {
    16 * touched_bytes >= 15 * bytes
}

/// Whether a block is so much larger than all that were `used` before that they say nothing of how it will be.
pub fn is_outsized(bytes: u64, used: u64) -> bool {
    used > 0 && bytes > 8 * used.max(1 << 20)
}

/// What a block that has grown to `size` may use without asking again, and what is kept free for it if it
/// had to move. Both are address space that takes no memory.
pub fn room_to_grow(size: u64) -> [u64; 2] {
    [size + size / 64, 2 * size]
}

/// Freed blocks go back to the kernel once they come to this, in a pool with so many free extents. Like glibc,
/// it keeps enough for the largest block that has `reused` the place of another, unless that was very large.
pub fn purged_from(extents: usize, reused: u64) -> u64 {
    let kept = if reused <= 32 << 20 { 2 * reused } else { 0 };
    (extents as u64 * (16 << 10)).max(1 << 20).max(kept)
}

/// A wide pool's site is better off with glibc, whose `free` takes no lock, if it frees most of its blocks.
pub fn is_churning(allocated: u64, live: u64) -> bool {
    allocated >= 256 && 8 * live < allocated
}
