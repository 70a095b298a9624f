//! What a run has saved, net of all that it has cost.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Ledger {
    /// The estimated peak RSS with its own allocator, less the real one. Negative for a loss.
    pub net_saved_bytes: i64,
    /// The most that this allocator would have needed for the pooled objects.
    pub native_heap_bytes: u64,
    /// At its greatest.
    pub overhead_bytes: Overhead,
    /// The whole run's, in all threads.
    pub cpu_seconds: f64,
    pub seconds: Seconds,
    /// How often emitted code was given back.
    pub flushes: u32,
    /// The longest that the runtime has held its lock, by the wall clock.
    #[serde(default)]
    pub longest_pause_seconds: f64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Overhead {
    pub code: u64,
    pub trampolines: u64,
    /// Facts, snapshots and what is known of patches.
    pub metadata: u64,
    /// Its own code, tables and other data.
    pub runtime: u64,
}

impl Overhead {
    pub fn total(&self) -> u64 {
        self.code + self.trampolines + self.metadata + self.runtime
    }
}

/// What compression has added to the run. Emission and conversion are timed, and the rest is estimated
/// from counts. It is a part of the board's format too.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Seconds {
    pub faults: f64,
    pub emission: f64,
    pub conversion: f64,
    pub slow_accesses: f64,
    pub generic_accesses: f64,
    pub emitted_code: f64,
}

impl Seconds {
    pub fn total(&self) -> f64 {
        self.faults
            + self.emission
            + self.conversion
            + self.slow_accesses
            + self.generic_accesses
            + self.emitted_code
    }
}
