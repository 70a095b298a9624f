//! How memory is taken from the kernel, and when it goes back.

/// A small pool doubles until it grows by this much at a time.
pub const LARGEST_SMALL_STEP: u64 = 256 << 10;
/// A view this large grows by huge pages. The last one is half empty on average, which a smaller
/// view could not afford.
pub const HUGE_FROM: u64 = 6 << 20;
/// Converted chunks of a view this large are copied once more, into huge pages. The TLB reaches most of a smaller one.
pub const COLLAPSED_FROM: u64 = 16 << 20;
/// glibc's heap grows by huge pages from this size on.
pub const HEAP_HUGE_FROM: u64 = 16 << 20;
/// A view this large has its new pages faulted in by one call, which is cheaper than one by one.
pub const POPULATE_FROM: u64 = 1 << 20;
/// A pool this large may hold room that a program under a limit will want back.
pub const WATCHED_FROM: u64 = 1 << 20;
/// Free memory passes between pools, and between them and glibc, once there is this much of it.
/// Until something else grows, keeping it costs no peak memory and saves faulting it in again.
pub const WORTH_MOVING: i64 = 2 << 20;
/// Shorter runs of free pages are not worth a system call, or the breaking up of a huge page.
pub const SHORTEST_RUN: u64 = 16 << 10;
/// The ballast beyond what compression saves: for a region's emission, and the steps of a switch.
pub const SPARE_BYTES: u64 = 8 << 20;
/// A thread adds up its use of glibc until it is this much, so that threads seldom write to one count.
pub const COUNTED_AT_ONCE: i64 = 32 << 10;

/// A compression takes a census of this many wide bytes at most, and converts as many at once: a few
/// milliseconds' worth, and all of a pool that has just passed the default threshold.
pub const CONVERTED_AT_ONCE: u64 = 5 << 20;
/// The rest is converted faster than pools grow, and in a program that only makes system calls a little at a time.
pub const CONVERTED_AT_GROWTH: u64 = 4 << 20;
pub const CONVERTED_AT_TICK: u64 = 512 << 10;
/// Giving back this much takes a millisecond or two.
pub const SWEPT_AT_ONCE: u64 = 16 << 20;

/// What a compression converts before the program goes on. One that has had a tick so few `seconds` ago may be
/// answering requests, and will soon have more ticks.
pub fn converted_at_first(seconds: f64) -> u64 {
    if seconds > 0.0 && seconds < 0.05 {
        CONVERTED_AT_TICK
    } else {
        CONVERTED_AT_ONCE
    }
}

/// How many neighbours are converted together, in a process with this many chunks. Each such run may become
/// a mapping of its own, and `vm.max_map_count` is 65,530 by default.
pub fn chunks_together(chunks: u64) -> u64 {
    const MOST_RUNS: u64 = 12_000;
    chunks / MOST_RUNS + 1
}

/// The least of those for a fault, in a pool of so many `chunks` that take `chunk_bytes` each. The fault and its system
/// calls cost as much as converting a small chunk.
pub fn chunks_at_fault(chunks: u64, chunk_bytes: u64) -> u64 {
    const RUN_BYTES: u64 = 256 << 10;
    (RUN_BYTES / chunk_bytes).min(chunks / 32)
}

/// Whether a cgroup with this `limit` is near it, so that what pools have `saved` is worth any time.
pub fn is_scarce(limit: u64, used: u64, saved: u64) -> bool {
    used.saturating_add(saved) > limit / 4 * 3
}

/// The free memory that pools keep while nothing else grows. A program that frees and allocates by turns would
/// fault in again all that is given back, so what it has lately taken back is kept for it.
#[derive(Default)]
pub struct Reserve {
    reused: f64,
    at: f64,
}

impl Reserve {
    const FADING_SECONDS: f64 = 10.0;

    /// `reused` bytes have been taken back since the last call.
    pub fn bytes(&mut self, reused: u64, pooled: u64, now: f64) -> u64 {
        let elapsed = now - std::mem::replace(&mut self.at, now);
        self.reused =
            self.reused * Self::FADING_SECONDS / (Self::FADING_SECONDS + elapsed) + reused as f64;
        (2 * self.reused as u64)
            .max(2 * WORTH_MOVING as u64)
            .max((pooled / 32).min(4 * SWEPT_AT_ONCE))
    }
}

/// Whether glibc's heap is being filled. A program may leave most of each block untouched, and a huge page would give
/// that memory, so each one that turns out so doubles the evidence that the next one takes.
#[derive(Default)]
pub struct Heap {
    full_in_a_row: u32,
    mistakes: u32,
}

impl Heap {
    /// Comes each time that the heap has grown by a huge page, with whether the last one `is_full`.
    pub fn wants_huge_page(&mut self, is_full: bool) -> bool {
        self.mistakes += u32::from(!is_full && self.is_convinced());
        self.full_in_a_row = if is_full { self.full_in_a_row + 1 } else { 0 };
        self.is_convinced()
    }

    fn is_convinced(&self) -> bool {
        self.full_in_a_row >> self.mistakes > 0
    }
}

/// The groups that a thread can keep freed objects of: enough that a burst seldom meets itself.
pub const STASH_PLACES: usize = 32;
/// It keeps no more than this of one group, because no other thread can have them meanwhile.
pub const STASHED_BYTES: u16 = 1 << 10;
/// How many new groups a thread takes at once. Four always end on a page. Few of the pages of larger objects are
/// shared, and a pool that has `used` so few groups is no thread's working set.
pub fn groups_together(stride: usize, used: u64) -> u64 {
    if stride <= 128 && used >= 8 { 4 } else { 1 }
}

/// Threads beyond this many are rationed at first. Whole groups would keep their objects on cache lines
/// of their own, but cost each thread up to 64 KiB in every pool that it touches.
pub const CROWD: usize = 32;

/// How many objects a rationed thread takes, the `nth` time. What it may leave unused stays a small
/// part of what it has used.
pub fn ration(nth: u8) -> u8 {
    nth.div_ceil(4)
}

/// Whether a view besides the largest may take a whole huge page while others have `unused` bytes left in theirs, and
/// all come to `mapped`. Many pools that grow side by side would each waste half of one.
pub fn affords_huge_page(unused: u64, mapped: u64) -> bool {
    unused <= (mapped / 64).max(1 << 20)
}

/// A block that grows by less than a quarter will soon grow again. glibc can often do that in place,
/// and reuses the holes for any size, where pools would keep a hole in every size on the way.
pub fn is_creeping(old_bytes: usize, new_bytes: usize) -> bool {
    new_bytes < old_bytes + old_bytes / 4
}

/// A smaller pool wastes too little to be judged, and says too little of its sites.
pub const JUDGED_FROM: u64 = 64 << 10;

/// Whether a pool's sites are better off with glibc, which reuses what `realloc` cuts off. The pool has
/// `added` so many bytes while `cut` were cut off; what it saves in headers makes up for a few.
pub fn is_wasteful(cut: u64, added: u64) -> bool {
    cut > added / 4
}

/// A pool lends its free objects if they come to this, and those of all idle pools of its stride to
/// [`WORTH_MOVING`]. Less would not be worth mixing two structures.
pub const SMALLEST_LOAN: u64 = 256 << 10;

/// How much pools of `total` bytes grow before their free objects are counted again. Counting then
/// reads at most about two bytes for each new one.
pub fn survey_interval(total: u64) -> u64 {
    (total / 128).max(JUDGED_FROM)
}

/// Objects of another shape may undo the compression of a lender of `wide_bytes`. That is worth it
/// once as much lies `trapped` in idle pools.
pub fn is_worth_mixing(trapped: u64, wide_bytes: u64) -> bool {
    trapped >= wide_bytes
}
