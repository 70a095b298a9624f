//! What the run's peak memory would have been with its own allocator, and so what was saved in the end.
//!
//! The process is looked at as the pools grow and switch. Natively it would then have had its present
//! memory, with a block for each object in place of the pools and of all that the runtime adds.

use analysis::layout::stride_of;
use emitter::descriptors::GROUP;

use crate::alloc::free::FreeList;
use crate::alloc::underneath;
use crate::host::maps::Resident;
use crate::jit::Jit;
use crate::os::pages::Pages;
use crate::os::{ranges, room, sys};
use crate::stats::Overhead;
use crate::store::{self, Handle};

/// The pools grow by one part in this many between two looks, in objects or by being expanded.
const GROWTH: u64 = 32;
const LEAST_GROWTH: u64 = 1 << 20;

#[derive(Default)]
pub struct Peaks {
    next_look: u64,
    /// The saving and the peak at the last look.
    last: (i64, u64),
    native: u64,
    /// The most that the pooled objects would have needed natively.
    pub native_heap: u64,
    /// At its greatest.
    pub overhead: Overhead,
}

/// What an object would take natively: as in `request2size` in glibc's malloc/malloc.c, or else its size class.
pub fn block_bytes(object_bytes: usize, is_glibc: bool) -> u64 {
    match is_glibc {
        true => (object_bytes as u64 + 8).next_multiple_of(16).max(32),
        false => stride_of(object_bytes) as u64,
    }
}

fn native_bytes(pool: Handle) -> u64 {
    if pool.has_blocks() {
        return pool.wide_bytes();
    }
    FreeList(pool).objects_in_use(0) * block_bytes(pool.object_bytes(), underneath::is_glibc())
}

fn resident_bytes(pool: Handle) -> u64 {
    if pool.has_blocks() {
        return pool.bytes_in_use();
    }
    // A pool's new memory is faulted in at once.
    let objects = pool.limit() - FreeList(pool).swept_groups() * GROUP;

    sys::page_up(pool.bytes_of(objects)) + FreeList(pool).own_bytes()
}

fn size() -> u64 {
    store::all()
        .map(|it| it.wide_bytes() + it.bytes_in_use())
        .sum()
}

fn overhead(jit: &Jit) -> Overhead {
    let [code, trampolines, metadata] = jit.bytes();
    let own = [ranges::runtime_image(), ranges::TABLE, room::own_range()];
    let resident = Pages::open().map_or(0, |pages| {
        own.map(|it| pages.resident_bytes(it)).iter().sum()
    });
    Overhead {
        code,
        trampolines,
        metadata,
        runtime: resident.saturating_sub(metadata),
    }
}

impl Peaks {
    pub fn is_due(&self) -> bool {
        size() >= self.next_look.max(LEAST_GROWTH)
    }

    /// A peak since the last look may be that of a switch, if one `has_switched`.
    pub fn observe(&mut self, jit: &Jit, has_switched: bool) {
        self.next_look = size() + (size() / GROWTH).max(LEAST_GROWTH);
        let (overhead, resident) = (overhead(jit), Resident::read());
        let native: u64 = store::all().map(native_bytes).sum();
        let ours = store::all().map(resident_bytes).sum::<u64>() + overhead.total();
        let saving = native as i64 - ours as i64;
        // A new peak between two looks is mostly one of large blocks, beside pools that were as before.
        let (saved_before, peak_before) =
            std::mem::replace(&mut self.last, (saving, resident.peak));
        let is_unseen =
            !has_switched && resident.peak > peak_before.max(resident.now + LEAST_GROWTH);
        let saved_then = if peak_before == 0 {
            saving
        } else {
            saved_before
        };
        let unseen = if is_unseen {
            resident.peak.saturating_add_signed(saved_then)
        } else {
            0
        };
        self.native = self
            .native
            .max(unseen)
            .max(resident.now.saturating_add_signed(saving));
        self.native_heap = self.native_heap.max(native);
        self.overhead = std::cmp::max_by_key(self.overhead, overhead, Overhead::total);
    }

    /// Negative if the run has needed more than it would have natively.
    pub fn net_saving(&self) -> i64 {
        self.native as i64 - self.last.1 as i64
    }
}
