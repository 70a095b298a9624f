//! What learning about the program's code may cost.

use emitter::Tier;

/// What a word by the generic routines takes. This and the meter's other costs are in nanoseconds on a
/// processor of the usual pace.
pub const GENERIC_ACCESS_COST: i32 = 9;

pub fn slow_access_cost(bytes: u8) -> i32 {
    25 + 3 * i32::from(bytes)
}

/// A thread is sampled each time that its meter has counted about this many. A sample takes a thousand.
pub const SAMPLE_PERIOD: i32 = 50_000;
/// Samples add no more pools and offsets to a fact than the full tier has a use for.
pub const MAX_SAMPLED_ACCESSES: usize = 48;

/// An access is patched at this fault. One that runs twice mostly runs thousands of times, and by then its
/// neighbours have shown what they touch.
pub const COLD_FAULTS: u16 = 2;
/// Under `--tier cold`, a loop would otherwise take a thousand times as long.
pub const FORCED_COLD_FAULTS: u16 = 1000;

/// Up to this much code in all, none is worth holding back. Eager code is not metered, and where much of it
/// touches cells, it is mostly an interpreter's that touches them all the time.
pub fn may_be_eager(regions: u64, bytes: u64, has_cells: bool) -> bool {
    regions < if has_cells { 64 } else { 400 } && bytes < 1 << 20
}

/// A module with this much code would soon pass that, and all that was emitted until then would be wasted.
pub fn is_large_module(text_bytes: u64) -> bool {
    text_bytes > 2 << 20
}

/// What code and all that is kept about it may take, beside pools of this size.
fn allowance(pooled: u64) -> u64 {
    (pooled / 25).max(3 << 19)
}

/// An access that is patched at all mostly goes on to earn the hot tier, and a warm region that is replaced has only
/// added to the memory. So the warm tier is for code that has outgrown even its flushes.
pub fn first_tier(used: u64, pooled: u64) -> Tier {
    if used < 2 * allowance(pooled) {
        Tier::Hot
    } else {
        Tier::Warm
    }
}

/// How many samples one counts as. The full tier saves a part of what code in line costs, but nearly all of what a
/// generic access does.
pub fn heat_of(tier: Tier, is_generic: bool) -> u16 {
    if tier == Tier::Hot && is_generic {
        5
    } else {
        1
    }
}

/// The tier that a region has earned by its samples, which by then have cost about what emitting it
/// will. Memory that is scarce goes only to the hottest.
pub fn promotion(tier: Tier, samples: u16, used: u64, pooled: u64) -> Option<Tier> {
    let (next, needed) = match tier {
        Tier::Cold | Tier::Warm => (Tier::Hot, 2.0),
        Tier::Hot => (Tier::Full, 100.0),
        Tier::Full => return None,
    };
    let scarcity = (used as f64 / allowance(pooled) as f64).powi(4);
    (f64::from(samples) >= needed * (1.0 + scarcity / 2.0)).then_some(next)
}

/// Whether a region's `misses` have cost about what emitting it again will.
pub fn is_worth_renewing(misses: u16, code_bytes: u32) -> bool {
    u32::from(misses) > 2 + code_bytes / 400
}

/// Code that is still in use has to be emitted again after a flush, so each makes the next one later.
pub fn is_flush_due(used: u64, retired: u64, pooled: u64, flushes: u32) -> bool {
    let limit = allowance(pooled) + u64::from(flushes.min(16)) * (128 << 10);
    used > limit && (retired > used / 4 || used > 2 * limit)
}

/// Beyond this many destinations, a checked call's comparisons cost more than leaving the region.
pub const MAX_DESTINATIONS: usize = 12;
/// How many like accesses in a function foretell the others.
pub const TWINS: usize = 3;
/// A trap that still has no jump after this many hits will not get one.
pub const PATCH_ATTEMPTS: u32 = 5;
/// The slow path tells the JIT of one `rep stos` in this many.
pub const LEARN_CLEARING_EVERY: u64 = 1024;

/// A new destination has its regions emitted again, in a millisecond or two. A call that traps
/// when the run cannot afford that is no longer checked.
pub fn affords_lessons(lessons: u32, seconds: f64) -> bool {
    const FREE_LESSONS: f64 = 32.0;
    const LESSONS_A_SECOND: f64 = 20.0;
    f64::from(lessons) < FREE_LESSONS + LESSONS_A_SECOND * seconds
}

/// For a trap that could not be turned into a jump, which takes about 3 µs each time.
pub fn affords_traps(hits: u32, seconds: f64) -> bool {
    const TRAPS_A_SECOND: f64 = 60_000.0;
    f64::from(hits) <= TRAPS_A_SECOND * (0.1 + seconds)
}

/// Arenas grow with the code, so that a little of it takes little address space.
pub fn arena_bytes(emitted: u64) -> u64 {
    emitted.next_power_of_two().clamp(256 << 10, 2 << 20)
}
