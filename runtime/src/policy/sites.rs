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

/// A pool's shape is first taken at this size: early, since objects that exist when it joins a family
/// stay wide, but after the first few, which are often unlike the rest.
pub const SHAPED_FROM: u64 = 16 << 10;
/// A shape is that of this many objects.
pub const SHAPE_SAMPLE: u64 = 64;
/// This many pools of one shape are a family. Fewer are likely to be different structures, which are
/// better off with a layout each.
pub const SMALLEST_FAMILY: usize = 8;
/// Pools up to this many are few: they are free, and each can afford its own layout and code.
const FEW_POOLS: usize = 256;

/// The last pools are kept for those that sites share: for each stride, one for probation and two for
/// overflow.
pub fn has_room(pools: usize) -> bool {
    pools < MAX_POOLS - 3 * (MAX_OBJECT_BYTES / 16)
}

/// Under a threshold that small pools reach by themselves, a few of them need no family.
pub fn forms_families(threshold: u64, pools: usize) -> bool {
    threshold > LATEST_MERGE || pools > FEW_POOLS
}

/// A pool costs a page or two, so only the first pools, and a site's first sizes, are not earned.
pub fn is_free(pools: usize, earlier_sizes: usize) -> bool {
    pools < FEW_POOLS && earlier_sizes < 2
}

/// How many objects earn a site its pool. A size that no structure with a pointer has needs fewer,
/// to get its text out of the shared pool.
pub fn probation(size: usize) -> u16 {
    const BYTES: usize = 16 << 10;
    (BYTES / size.next_multiple_of(8) / if size.is_multiple_of(8) { 1 } else { 7 }) as u16
}

/// A site earns no pool if less than half of its probation's objects are left over.
pub fn has_piled_up(objects: u64, size: usize) -> bool {
    2 * objects >= probation(size).into()
}

/// In a larger shared pool it would take too long to tell, so every site earns its own.
pub const LATEST_REST: u64 = 512 << 10;
