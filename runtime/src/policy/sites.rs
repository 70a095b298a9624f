//! Which sites get a pool of their own, and which share one.

use analysis::layout::MAX_OBJECT_BYTES;
use emitter::descriptors::MAX_POOLS;

pub const MAX_WRAPPERS: usize = 6;
/// A frame larger than this is no wrapper's.
pub const MAX_WRAPPER_FRAME: u64 = 4096;
/// A site is reviewed for merging after this many objects: enough for their links to show, and few
/// enough to be rare outliers after a merge.
pub const YOUTH: u16 = 4;
/// Pools are reviewed again each time they grow, until they are this large.
pub const LATEST_MERGE: u64 = 512 << 10;
/// A review looks at this many objects, and for a new site at this many pools of its size.
pub const MERGE_SAMPLE: u64 = 128;
pub const MERGE_CANDIDATES: usize = 8;

/// The last pools are kept for the shared ones, one for each stride.
pub fn has_room(pools: usize) -> bool {
    pools < MAX_POOLS - MAX_OBJECT_BYTES / 16
}

/// A pool costs a page or two, so only the first pools, and a site's first sizes, are not earned.
pub fn is_free(pools: usize, earlier_sizes: usize) -> bool {
    pools < 256 && earlier_sizes < 2
}

/// How many objects earn a site its pool. A size that no structure with a pointer has needs fewer,
/// to get its text out of the shared pool.
pub fn probation(size: usize) -> u16 {
    const BYTES: usize = 16 << 10;
    (BYTES / size.next_multiple_of(8) / if size.is_multiple_of(8) { 1 } else { 7 }) as u16
}
