//! Keeps the process's [`Board`] up to date, at a small share of the time that the lock is held anyway.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use analysis::reason::Reason;

use super::Run;
use super::board::{self, Board, Sign, Slot, Totals};
use super::history;
use super::peaks::block_bytes;
use super::schedule::News;
use crate::alloc::{cursor, underneath};
use crate::os::{ranges, sys};
use crate::store::{self, Handle};

/// A smaller pool has no row unless it has been compressed, so rows take no memory to speak of.
const LISTED_FROM: u64 = 64 << 10;
/// The lock is held for this long between two posts, and for so much more for each pool. A post takes about a
/// fiftieth of that.
const SECONDS_BETWEEN_POSTS: f64 = 20e-6;
const SECONDS_FOR_EACH_POOL: f64 = 2e-6;
/// Or the wall clock has gone on for this long.
const LONGEST_GAP_SECONDS: f64 = 0.05;
/// A name has at most 255 bytes, so these fit in a note.
const MAX_SITES: usize = 128;

static SIGN: Sign = Sign {
    magic: board::MAGIC,
    version: board::VERSION,
    board: AtomicU64::new(0),
};
// SAFETY: it holds only integers.
static BOARD: Board = unsafe { std::mem::zeroed() };

#[derive(Default)]
pub struct Poster {
    /// How much longer the lock is held before the next post.
    seconds_left: f64,
    posted_at: f64,
    news: News,
    totals: Vec<u8>,
    /// By pool: the position of its row.
    rows: Vec<Option<u16>>,
    /// By row.
    listed: Vec<Listed>,
}

#[derive(Default)]
struct Listed {
    /// Its counts of sites and expansions, and its reason. With the generation, they tell when a note is due.
    described: Option<(usize, u32, Option<Reason>)>,
    generation: Option<u32>,
    note: Vec<u8>,
}

impl Poster {
    /// The lock has been held from `start` until `now`.
    pub fn keep_up(&mut self, run: &Run, start: f64, now: f64) {
        self.seconds_left -= now - start;
        if self.seconds_left <= 0.0
            || now > self.posted_at + LONGEST_GAP_SECONDS
            || self.news != run.news()
        {
            self.posted_at = now;
            self.post(run);
        }
    }

    #[cold]
    fn post(&mut self, run: &Run) {
        let mut unlisted_bytes = 0;
        self.rows.resize(store::all().count(), None);
        for pool in store::all() {
            let objects = cursor::peak_objects(pool);
            match self.row_of(pool) {
                Some(row) => self.post_pool(run, pool, row, objects),
                None if pool.has_blocks() => unlisted_bytes += pool.wide_bytes(),
                None => {
                    unlisted_bytes +=
                        objects * block_bytes(pool.object_bytes(), underneath::is_glibc())
                }
            }
        }
        BOARD.rows_used.store(self.listed.len() as u64, Release);
        let image = ranges::runtime_image();
        let totals = board::note(&Totals {
            counts: history::counts(run),
            jit_bytes: run.jit.bytes(),
            unlisted_bytes,
            is_glibc: underneath::is_glibc(),
            large_block_bytes: underneath::peak_bytes(),
            runtime_image: [image.start, image.end],
        });
        replace(&BOARD.totals, &mut self.totals, totals);
        SIGN.board.store(sys::address_of(&BOARD), Release);
        // Nothing in this process reads the sign, so the compiler could leave it out.
        std::hint::black_box(&SIGN);
        self.news = run.news();
        self.seconds_left = SECONDS_BETWEEN_POSTS + SECONDS_FOR_EACH_POOL * self.rows.len() as f64;
    }

    fn row_of(&mut self, pool: Handle) -> Option<usize> {
        let row = &mut self.rows[usize::from(pool.id)];
        if row.is_none() && (pool.wide_bytes() >= LISTED_FROM || pool.generation().is_some()) {
            *row = Some(self.listed.len() as u16);
            self.listed.push(Listed::default());
        }
        row.map(usize::from)
    }

    fn post_pool(&mut self, run: &Run, pool: Handle, row: usize, objects: u64) {
        let (listed, row) = (&mut self.listed[row], &BOARD.rows[row]);
        let sites = (run.sites.origins.get(&pool.id)).map_or(0, |it| it.sites.len());
        let described = Some((sites, run.history.of(pool).expansions, run.why_wide(pool)));
        let generation = pool.generation().map(|it| it.number);
        if (described, generation) != (listed.described, listed.generation) {
            (listed.described, listed.generation) = (described, generation);
            let mut description = history::describe(run, pool);
            description.sites.truncate(MAX_SITES);
            replace(&row.pool, &mut listed.note, board::note(&description));
        }
        row.peak_objects.store(objects, Relaxed);
        row.filled.store(pool.filled(), Relaxed);
    }
}

pub fn post_longest_pause(seconds: f64) {
    (BOARD.longest_pause_nanoseconds).store((seconds * 1e9) as u64, Relaxed);
}

/// `kept` owns the note that is in `slot`.
fn replace(slot: &Slot, kept: &mut Vec<u8>, note: Vec<u8>) {
    slot.note.store(sys::address_of(note.as_ptr()), Release);
    slot.changes.fetch_add(1, SeqCst);
    *kept = note;
}
