//! Where the memory is that was not pooled.

use crate::alloc::underneath;
use crate::host::maps::Resident;
use crate::os::sys;
use crate::stats::{Memory, Place, PoolStats};

/// Less than this is not worth a word: the runtime and libc take half of it.
const LEAST_BYTES: u64 = 16 << 20;
/// Little was pooled if some other place has this many times as much.
const OUTWEIGHS: u64 = 2;

pub fn survey(pools: &[PoolStats]) -> Memory {
    let (large_blocks, child) = (underneath::peak_bytes(), child_peak_rss_bytes());
    divide(pools, Resident::read(), large_blocks, child)
}

/// Shares out the peak of any process.
pub fn divide(
    pools: &[PoolStats],
    resident: Resident,
    large_block_bytes: u64,
    child_peak_rss_bytes: u64,
) -> Memory {
    // A block without cells is as it would be with malloc.
    let is_pooled = |pool: &&PoolStats| pool.blocks.is_none_or(|it| it.cell_bytes.is_some());
    let total = |bytes: fn(&PoolStats) -> usize| -> u64 {
        let sizes = pools
            .iter()
            .filter(is_pooled)
            .map(|it| it.peak_objects * bytes(it) as u64);
        sizes.sum()
    };
    let others = pools.iter().filter(|it| !is_pooled(it));
    let large_block_bytes = others.fold(large_block_bytes, |sum, it| {
        sum.saturating_add(it.peak_objects * it.stride_bytes as u64)
    });
    let (peak_rss_bytes, file_bytes) = (resident.peak, resident.in_files);
    let in_pools = total(|pool| pool.reason.map_or(pool.record_bytes, |_| pool.stride_bytes));
    let rest = peak_rss_bytes.saturating_sub(file_bytes + in_pools);
    // Blocks that were never touched are not resident.
    let large_block_bytes = large_block_bytes.min(rest);
    let memory = Memory {
        rss_bytes: resident.now,
        peak_rss_bytes,
        pooled_bytes: total(|pool| pool.stride_bytes),
        large_block_bytes,
        file_bytes,
        own_mapping_bytes: rest - large_block_bytes,
        child_peak_rss_bytes,
        mostly_in: None,
    };
    Memory {
        mostly_in: mostly_in(&memory),
        ..memory
    }
}

fn child_peak_rss_bytes() -> u64 {
    // SAFETY: `rusage` holds only integers, and on x86-64 libc's is the kernel's.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        let arguments = [
            libc::RUSAGE_CHILDREN as u64,
            sys::address_of(&raw mut usage),
        ];
        sys::call(libc::SYS_getrusage, arguments);
        (usage.ru_maxrss as u64) << 10
    }
}

fn mostly_in(memory: &Memory) -> Option<Place> {
    // A child's peak starts at what its parent had resident.
    let child = Some(memory.child_peak_rss_bytes).filter(|&it| it / 3 * 2 > memory.peak_rss_bytes);
    let places = [
        (Place::LargeBlocks, memory.large_block_bytes),
        (Place::OwnMappings, memory.own_mapping_bytes),
        (Place::Files, memory.file_bytes),
        (Place::Child, child.unwrap_or(0)),
    ];
    let (place, bytes) = places.into_iter().max_by_key(|place| place.1)?;
    (bytes >= LEAST_BYTES.max(OUTWEIGHS * memory.pooled_bytes)).then_some(place)
}
