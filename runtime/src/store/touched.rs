//! Which cells have memory. A program may allocate a vast block and touch little of it, and the rest is
//! zeros in any view, which must be neither read nor written.

use std::ops::Range;

use emitter::descriptors::GROUP;

use super::chunks::{chunk_of, chunks_below, first_of};
use super::{Handle, Home, Store};
use crate::os::pages::Pages;

/// An estimate looks at this many cells.
const SURVEYED: u64 = 128;

/// The objects that may hold other values than zero. In a pool of objects, those are all.
pub struct Touched {
    /// In order, and apart.
    pub indices: Vec<Range<u64>>,
    pub is_all: bool,
}

impl Touched {
    /// Of `indices`, which must have this `home`.
    pub(super) fn in_view(home: Home, indices: Range<u64>) -> Self {
        let (place, mut found) = (home.place(), Vec::<Range<u64>>::new());
        let pages = (home.0.has_blocks() && !indices.is_empty()).then(Pages::open_if_truthful);
        let all = place.of(indices.start)..place.of(indices.end);
        let runs = match pages.flatten() {
            Some(pages) => pages.touched(all),
            None => vec![all],
        };
        for run in runs {
            let start = (run.start.saturating_sub(place.base) / place.step).max(indices.start);
            let end = (run.end - place.base).div_ceil(place.step).min(indices.end);
            match found.last_mut().filter(|last| last.end >= start) {
                Some(last) => last.end = end,
                None => found.extend((start < end).then_some(start..end)),
            }
        }
        Self {
            is_all: found.first() == Some(&indices),
            indices: found,
        }
    }

    /// The groups that have any of them.
    pub(super) fn groups(&self) -> Vec<Range<u64>> {
        let mut done = 0;
        let groups = |run: &Range<u64>| {
            let start = done.max(run.start / GROUP);
            done = run.end.div_ceil(GROUP);
            start..done
        };
        self.indices.iter().map(groups).collect()
    }
}

/// The runs of chunks that are wholly untouched, each with one home. Counts the filled cells on the way.
pub fn untouched_chunks(store: &Store, pool: Handle) -> Vec<Range<u64>> {
    let (mut found, mut filled) = (Vec::new(), 0);
    for (home, indices) in store.runs(pool, 1..pool.limit()) {
        let mut next = chunk_of(indices.start);
        for run in Touched::in_view(home, indices.clone()).indices {
            found.push(next..chunk_of(run.start));
            next = chunks_below(run.end);
            filled += run.end - run.start;
        }
        found.push(next..chunks_below(indices.end));
    }
    pool.set_filled(filled);
    found.retain(|run| !run.is_empty());
    found
}

/// Like [`survey`], for a pool that is looked at all the time. One that is dense and has been filled so far is taken
/// to go on like that.
pub fn keep_up(store: &Store, pool: Handle) {
    let (filled, is_sparse) = (pool.filled(), store.pools[usize::from(pool.id)].is_sparse);
    match is_sparse || filled < pool.objects() - pool.objects() / 16 {
        true => survey(store, pool),
        false => pool.set_filled(filled),
    }
}

/// Estimates the filled cells from a sample, so that it takes a bounded time.
pub fn survey(store: &Store, pool: Handle) {
    let Some(pages) = Pages::open_if_truthful().filter(|_| pool.objects() > 0) else {
        return;
    };
    let is_filled = |nth: &u64| {
        let index = first_of(0) + (2 * nth + 1) * (pool.objects() - 1) / (2 * SURVEYED);
        pages.is_populated(store.home(pool, chunk_of(index)).place().of(index))
    };
    pool.set_filled((0..SURVEYED).filter(is_filled).count() as u64 * pool.objects() / SURVEYED);
}
