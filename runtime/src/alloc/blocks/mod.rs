//! Allocations that are too large for objects. Where a program cuts them into cells of one size, they are the
//! *blocks* of a pool whose objects are those cells.
//!
//! A site of small blocks is judged by some that the allocator underneath has served. A large block gets a pool of
//! its own, and is *on trial* there until the program has written enough to it.

pub mod carving;
pub mod excerpts;
mod extents;
pub mod grid;

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use analysis::layout::MAX_OBJECT_BYTES;
use analysis::reason::Reason;
use analysis::site::Site;
use emitter::PoolId;
use rustc_hash::FxHashMap;

use super::table::CLASSES;
use crate::policy::blocks::Sizes;
use carving::Carving;

/// [`Sizes::large`], or 0 if all blocks are left to the allocator underneath.
static LARGE: AtomicU64 = AtomicU64::new(0);
static IS_EAGER: AtomicBool = AtomicBool::new(false);
static ARE_PLANNED: AtomicBool = AtomicBool::new(false);

/// Whether a site has to be looked at for its first block, and not only once one is noted.
#[inline(always)]
pub fn are_planned() -> bool {
    ARE_PLANNED.load(Relaxed)
}

pub fn enable(sizes: Sizes, are_planned: bool) {
    ARE_PLANNED.store(are_planned, Relaxed);
    IS_EAGER.store(sizes.is_eager, Relaxed);
    LARGE.store(sizes.large, Relaxed);
}

#[inline(always)]
pub fn sizes() -> Option<Sizes> {
    let large = LARGE.load(Relaxed);
    let is_eager = IS_EAGER.load(Relaxed);
    (large != 0).then_some(Sizes { large, is_eager })
}

/// What a program asks for.
#[derive(Clone, Copy)]
pub struct Request {
    pub bytes: u64,
    /// The size of each element, if it has called `calloc`.
    pub zeroed: Option<usize>,
}

impl Request {
    pub fn plain(bytes: usize) -> Self {
        let (bytes, zeroed) = (bytes as u64, None);
        Self { bytes, zeroed }
    }

    #[inline(always)]
    pub fn is_large(self) -> bool {
        self.bytes >= LARGE.load(Relaxed)
    }

    /// What stands for its size in a site's key. One site often serves several kinds of cell, each with a size of
    /// block. A large block is mostly an array, whose size says nothing.
    #[inline(always)]
    pub fn class(self) -> usize {
        /// A prime, so that multiples of a page or of a cell are spread over all.
        const HASHED: u64 = 1021;
        const _: () = assert!(MAX_OBJECT_BYTES + 1 + (HASHED as usize) < CLASSES);
        match self.is_large() {
            true => CLASSES - 1,
            false => MAX_OBJECT_BYTES + 1 + (self.bytes % HASHED) as usize,
        }
    }
}

/// What is known of one site's blocks of one class.
pub struct Candidate {
    /// From the call to the allocator, through its wrappers, to the site.
    pub path: Vec<Site>,
    /// The size of its cells, according to a plan or the DS Graph.
    pub hint: Option<usize>,
    /// Blocks of the allocator underneath that no look has seen yet.
    pub noted: Vec<Range<u64>>,
    /// The looks that have shown too little, and the pools that it has had on trial.
    pub looks: u32,
    pub trials: u32,
    /// About what it has added to the heap underneath.
    pub bytes: u64,
    /// The last of its blocks there that was large enough for huge pages.
    pub latest: Range<u64>,
    /// Why its blocks are left there.
    pub refusal: Option<Reason>,
}

impl Candidate {
    pub fn new(path: Vec<Site>, hint: Option<usize>) -> Self {
        Self {
            path,
            hint,
            noted: Vec::new(),
            looks: 0,
            trials: 0,
            bytes: 0,
            latest: 0..0,
            refusal: None,
        }
    }
}

/// A pool's one block, until it has shown what it holds.
pub struct Trial {
    pub key: u64,
    pub request: Request,
    pub faults: u32,
    /// The times that the runtime has come by for other reasons.
    pub visits: u64,
}

#[derive(Default)]
pub struct Blocks {
    /// By their keys in the table of sites.
    pub candidates: FxHashMap<u64, Candidate>,
    pub carvings: FxHashMap<PoolId, Carving>,
    pub trials: FxHashMap<PoolId, Trial>,
}
