//! `mlockall`, whose limit must count the program's memory and not the runtime's.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use emitter::descriptors::{TABLE_ADDRESS, Table};
use libc::{MCL_CURRENT, MCL_FUTURE, MCL_ONFAULT};

use crate::code::maps::{self, Mapping};
use crate::engine::{self, Engine, SEALED};
use crate::{pool, room, sys};

/// The call's result, or `None` if it is still to be made.
pub fn lock_all(flags: u64) -> Option<i64> {
    (engine::exists() && !SEALED.load(Relaxed))
        .then(|| engine::locked(|it| it.lock_all(flags as i32)))
}

impl Engine {
    fn lock_all(&mut self, flags: i32) -> i64 {
        let lock = |flags: i32| sys::call_by_value(libc::SYS_mlockall, [flags as u64]);
        let limit = sys::soft_limit(libc::RLIMIT_MEMLOCK);
        room::LOCKED.store(true, Relaxed);
        room::release();
        // Root is not bound by the limit, but a server locks its memory and then stops being root.
        if limit == libc::RLIM_INFINITY {
            return lock(flags);
        }
        self.retreat(Reason::LockedMemory);
        let mut own = self.own_ranges();
        own.sort_unstable_by_key(|range| range.start);
        let text = maps::read().unwrap_or_default();
        // The vsyscall page is listed, but is no mapping.
        let mappings = (text.lines().filter_map(Mapping::parse).map(|it| it.range))
            .filter(|range| range.start >> 63 == 0);
        let theirs: Vec<_> = mappings.clone().flat_map(|it| without(it, &own)).collect();
        let result = lock(flags);
        if result == 0 {
            for range in mappings.flat_map(|it| without(it, &theirs)) {
                sys::call_by_value(libc::SYS_munlock, [range.start, range.end - range.start]);
            }
        }
        let bytes: u64 = theirs.iter().map(|range| range.end - range.start).sum();
        if result != -i64::from(libc::ENOMEM) || !(1..=limit).contains(&bytes) {
            return result;
        }
        let on_fault = u64::from(flags & MCL_ONFAULT != 0);
        for range in theirs {
            // Like `mlockall`, this passes over what cannot be locked or read.
            sys::call_by_value(
                libc::SYS_mlock2,
                [range.start, range.end - range.start, on_fault],
            );
        }
        if flags & MCL_FUTURE != 0 {
            lock(flags & !MCL_CURRENT)
        } else {
            0
        }
    }

    /// Whole pages that the process would not have without the runtime.
    fn own_ranges(&mut self) -> Vec<Range<u64>> {
        let table = TABLE_ADDRESS as u64..sys::page_up((TABLE_ADDRESS + size_of::<Table>()) as u64);
        let mut ranges = vec![
            table,
            room::OWN,
            pool::GROUPS,
            super::dispatch::runtime_image(),
        ];
        ranges.extend(self.code.own_ranges());
        ranges
    }
}

/// The parts of `range` that are in none of `holes`, which are in order.
fn without(mut range: Range<u64>, holes: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut parts = Vec::new();
    for hole in holes {
        parts.push(range.start..hole.start.min(range.end));
        range.start = range.start.max(hole.end);
    }
    parts.push(range);
    parts.retain(|part| !part.is_empty());
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_are_cut_out() {
        let holes = [0..12, 15..17, 30..40, 50..60];
        assert_eq!(without(10..35, &holes), [12..15, 17..30]);
        assert!(without(31..40, &holes).is_empty());
    }
}
