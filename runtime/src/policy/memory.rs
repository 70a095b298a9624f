//! How memory is taken from the kernel, and when it goes back.

/// A small pool doubles until it grows by this much at a time.
pub const LARGEST_SMALL_STEP: u64 = 256 << 10;
/// A view this large grows by huge pages. The last one is half empty on average, which a smaller
/// view could not afford.
pub const HUGE_FROM: u64 = 6 << 20;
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
