//! Which of a process and its forks reports.
//!
//! The first holds the seat until it exits. A fork that lives on, as a daemon does, may then take it,
//! unless its report would tell of less than the one that it replaces.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::os::{room, sys};

const VACANT: u64 = 0;
/// A parent may allocate one part in this many after the fork, and its daemon still follows it.
const TOLERANCE: u64 = 8;

pub struct Seat {
    holder: AtomicU64,
    /// What the last holder had pooled when it last reported.
    pooled_bytes: AtomicU64,
}

impl Seat {
    /// In a page that forks share, which no change of directory, descriptors or user takes from them.
    pub fn shared(holder: u64) -> &'static Self {
        let (page, flags) = (room::map(sys::PAGE), libc::MAP_SHARED | libc::MAP_ANONYMOUS);
        let (protection, flags) = (sys::READ_WRITE as u64, (flags | libc::MAP_FIXED) as u64);
        // SAFETY: the page is ours for good. It stays private if this is refused, and zeros are a seat.
        let seat = unsafe {
            sys::call(libc::SYS_mmap, [page, sys::PAGE, protection, flags, !0]);
            &*(page as *const Self)
        };
        seat.holder.store(holder, Relaxed);
        seat
    }

    pub fn is_vacant(&self) -> bool {
        self.is_held_by(VACANT)
    }

    pub fn is_held_by(&self, process: u64) -> bool {
        self.holder.load(Acquire) == process
    }

    /// Says whether `process` holds it now. One that `is_ending` must have more to tell than the last,
    /// or the process between the two forks of a daemon would report too.
    pub fn take(&self, process: u64, pooled_bytes: u64, is_ending: bool) -> bool {
        let holder = self.holder.load(Acquire);
        if holder == process {
            self.pooled_bytes.store(pooled_bytes, Relaxed);
        }
        // `daemon` ends the parent without a word.
        if holder == process || holder != VACANT && sys::exists(holder) {
            return holder == process;
        }
        let last = self.pooled_bytes.load(Relaxed);
        let least = if is_ending {
            last + 1
        } else {
            last - last / TOLERANCE
        };
        let take = || (self.holder).compare_exchange(holder, process, AcqRel, Relaxed);
        pooled_bytes >= least && take().is_ok()
    }

    /// For the first process, which a fork in another PID namespace takes for gone.
    pub fn claim(&self, process: u64) {
        self.holder.store(process, Release);
    }

    /// For the holder.
    pub fn leave(&self, pooled_bytes: u64) {
        self.pooled_bytes.store(pooled_bytes, Relaxed);
        self.holder.store(VACANT, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passes_to_one_fork_that_has_as_much_to_tell() {
        let seat = Seat {
            holder: 1.into(),
            pooled_bytes: 0.into(),
        };
        let living = sys::process_id();
        assert!(seat.take(1, 0, true) && !seat.take(2, 9000, false));
        seat.leave(800);
        assert!(!seat.take(2, 600, false) && !seat.take(3, 800, true));
        assert!(seat.take(living, 750, false) && !seat.take(5, 9000, false));
        seat.leave(750);
        let gone = 1 << 23;
        assert!(seat.take(gone, 751, true) && seat.take(living, 751, false));
    }
}
