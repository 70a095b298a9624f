//! `mlockall`, whose limit must count the program's memory and not the runtime's.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use libc::{MCL_CURRENT, MCL_FUTURE, MCL_ONFAULT};

use crate::engine::{self, Engine};
use crate::host::maps::{self, Mapping};
use crate::os::ranges::{self, GROUPS, OWN, TABLE};
use crate::os::{room, sys};

/// The call's result, or `None` if it is still to be made.
pub fn lock_all(flags: u64) -> Option<i64> {
    engine::is_open().then(|| engine::locked(|engine| lock_programs_own(engine, flags as i32)))
}

fn lock_programs_own(engine: &mut Engine, flags: i32) -> i64 {
    // SAFETY: here and below, locking changes no contents.
    let lock = |flags: i32| unsafe { sys::call(libc::SYS_mlockall, [flags as u64]) };
    let limit = sys::soft_limit(libc::RLIMIT_MEMLOCK);
    room::LOCKED.store(true, Relaxed);
    room::release();
    // Root is not bound by the limit, but a server locks its memory and then stops being root.
    if limit == libc::RLIM_INFINITY {
        return lock(flags);
    }
    engine.retreat(Reason::LockedMemory);
    let mut own = vec![TABLE, OWN, GROUPS, ranges::runtime_image()];
    own.extend(engine.jit.own_ranges());
    own.sort_unstable_by_key(|range| range.start);
    let text = maps::read().unwrap_or_default();
    // The vsyscall page is listed, but is no mapping.
    let mappings = (text.lines().filter_map(Mapping::parse).map(|it| it.range))
        .filter(|range| range.start >> 63 == 0);
    let theirs: Vec<_> = mappings.clone().flat_map(|it| without(it, &own)).collect();
    let result = lock(flags);
    if result == 0 {
        for range in mappings.flat_map(|it| without(it, &theirs)) {
            _ = sys::unlock(range);
        }
    }
    let bytes: u64 = theirs.iter().map(|range| range.end - range.start).sum();
    if result != -i64::from(libc::ENOMEM) || !(1..=limit).contains(&bytes) {
        return result;
    }
    let on_fault = u64::from(flags & MCL_ONFAULT != 0);
    for range in theirs {
        let arguments = [range.start, range.end - range.start, on_fault];
        // Like `mlockall`, this passes over what cannot be locked or read.
        // SAFETY: see above.
        unsafe { sys::call(libc::SYS_mlock2, arguments) };
    }
    if flags & MCL_FUTURE != 0 {
        lock(flags & !MCL_CURRENT)
    } else {
        0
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
