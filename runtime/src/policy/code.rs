//! What learning about the program's code may cost.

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
