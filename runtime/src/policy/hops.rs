//! When a link is a hop. One saves two or three bytes, and each of its exceptions takes about forty.

/// A census may find one exception among this many objects.
const FIRST_SHARE: u64 = 120;
/// A distance is usual if at most one hop in this many has another.
const UNUSUAL_SHARE: usize = 16;
/// Exceptions may come to half a byte for each hop, beside this much that any pool may have.
const FREE_BYTES: u64 = 1 << 10;
/// Hops take longer to follow than indices, and the pool is converted again if they fail. So they must save one part in
/// this many of a record.
const LEAST_SAVING: usize = 10;
/// Their exceptions may take half as much of the time, which is the budget's rate. Rare ones can be hot: the links at
/// the top of a tree are the longest.
const TIME_SHARE: f64 = 0.5 / LEAST_SAVING as f64;
/// About what a widening takes, which a shorter burst is not worth.
const BURST_SECONDS: f64 = 0.005;

/// The distance that nearly all of these hops have. Emitted code expects it, and each other one is mispredicted.
pub fn usual_distance(mut distances: Vec<i8>) -> Option<i8> {
    distances.sort_unstable();
    let median = *distances.get(distances.len() / 2)?;
    let others = distances.iter().filter(|&&it| it != median).count();
    (others * UNUSUAL_SHARE <= distances.len()).then_some(median)
}

/// For records of these sizes, `with` hops and `without`.
pub fn are_worthwhile(with: usize, without: usize) -> bool {
    without.saturating_sub(with) * LEAST_SAVING >= without
}

/// The most exceptions that a census of so many `objects` may find in a hop.
pub fn exceptions_at_first(objects: u64) -> usize {
    (objects / FIRST_SHARE) as usize
}

/// Whether exceptions may take these `bytes`, where all objects together have so many `hops`.
pub fn affords_exceptions(bytes: u64, hops: u64) -> bool {
    bytes <= FREE_BYTES + hops / 2
}

/// The time that a pool's exceptions have taken beyond their share.
#[derive(Clone, Copy, Default)]
pub struct Debt {
    seconds: f64,
    at: f64,
}

impl Debt {
    /// Adds so many `seconds`, and says whether that can be borne.
    pub fn bears(&mut self, seconds: f64, now: f64) -> bool {
        let elapsed = (now - std::mem::replace(&mut self.at, now)).max(0.0);
        self.seconds = (self.seconds - TIME_SHARE * elapsed).max(0.0) + seconds;
        self.seconds <= BURST_SECONDS
    }
}
