//! Another process's stats, from the board in its memory. Only the command line runs this.
//!
//! The process is told nothing and does nothing. All that is read from it may be wrong, or change
//! meanwhile, so every count is bounded and sums saturate.

use std::mem::offset_of;
use std::ops::Range;

use emitter::descriptors::{GROUP, Group, MAX_POOLS, SLOT_BITS};
use serde::de::DeserializeOwned;

use crate::host::maps::{Mapping, Resident};
use crate::os::ranges;
use crate::report::board::{self, Board, Pool, Row, Sign, Slot, Totals};
use crate::report::memory;
use crate::report::peaks::block_bytes;
use crate::stats::{Ledger, Overhead, Stats};

/// How the name of the runtime's file ends, as a memfd and in the cache.
const IMAGES: [&str; 2] = ["/memfd:ptrpress", ".runtime"];
/// Limits on the search for the sign. The runtime has one data segment, of a few pages.
const MAX_SEGMENTS: usize = 16;
const MAX_SEGMENT_BYTES: u64 = 1 << 20;
/// A note is replaced far less often than it can be read.
const ATTEMPTS: usize = 100;
/// Free objects are counted in at most this many runs of this many groups, which is all of 4M objects.
const MAX_RUNS: u64 = 256;
const RUN_GROUPS: u64 = 256;

/// What the kernel tells of a process.
pub struct Process<'a> {
    pub id: u64,
    /// Fills a buffer from an address, and says whether it could.
    pub read: &'a dyn Fn(u64, &mut [u8]) -> bool,
    pub smaps: &'a str,
    pub rss_bytes: u64,
    pub peak_rss_bytes: u64,
    pub file_bytes: u64,
    pub cpu_seconds: f64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    NoRuntime,
    /// Its runtime is loaded, and has not started.
    NotStarted,
    OtherVersion,
    Garbled,
}

/// A mapping, and how many of its bytes are resident.
type Area<'a> = (Mapping<'a>, u64);

impl Process<'_> {
    /// The net saving and the overhead are those of this moment.
    pub fn stats(&self) -> Result<Stats, Unreadable> {
        let areas = self.areas();
        let board = self.find_board(&areas)?;
        self.read_board(board, &areas).ok_or(Unreadable::Garbled)
    }

    fn areas(&self) -> Vec<Area<'_>> {
        let mut areas: Vec<Area> = Vec::new();
        for line in self.smaps.lines() {
            if let Some((rss, area)) = line.strip_prefix("Rss:").zip(areas.last_mut()) {
                area.1 = 1024 * rss.trim_end_matches("kB").trim().parse().unwrap_or(0);
            } else {
                areas.extend(Mapping::parse(line).map(|mapping| (mapping, 0)));
            }
        }
        areas
    }

    fn find_board(&self, areas: &[Area]) -> Result<u64, Unreadable> {
        let mappings = areas.iter().map(|area| &area.0);
        let is_image = |path: &str| IMAGES.iter().any(|end| path.ends_with(end));
        let segments = mappings.filter(|it| is_image(it.path) && it.permissions == "rw-p");
        let mut failure = Unreadable::NoRuntime;
        for Mapping { range, .. } in segments.take(MAX_SEGMENTS) {
            let mut bytes = vec![0; (range.end - range.start).min(MAX_SEGMENT_BYTES) as usize];
            if !(self.read)(range.start, &mut bytes) {
                return Err(Unreadable::Garbled);
            }
            let sign = memchr::memmem::find(&bytes, &board::MAGIC);
            let field = |offset| self.word(range.start + sign? as u64, offset);
            match [offset_of!(Sign, version), offset_of!(Sign, board)].map(field) {
                [Some(board::VERSION), Some(board @ 1..)] => return Ok(board),
                [Some(board::VERSION), _] => failure = Unreadable::NotStarted,
                _ => failure = Unreadable::OtherVersion,
            }
        }
        Err(failure)
    }

    fn bytes<const N: usize>(&self, address: u64, offset: usize) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (self.read)(address.checked_add(offset as u64)?, &mut bytes).then_some(bytes)
    }

    fn word(&self, address: u64, offset: usize) -> Option<u64> {
        self.bytes(address, offset).map(u64::from_le_bytes)
    }

    /// The note in the slot at `offset`, read again if it may have been freed meanwhile.
    fn note<T: DeserializeOwned>(&self, board: u64, offset: usize) -> Option<T> {
        let changes = || self.word(board, offset + offset_of!(Slot, changes));
        (0..ATTEMPTS).find_map(|_| {
            let before = changes()?;
            let note = self.word(board, offset + offset_of!(Slot, note))?;
            let len = u32::from_le_bytes(self.bytes(note, 0)?) as usize;
            let mut bytes = (len <= board::MAX_NOTE_BYTES).then(|| vec![0; len])?;
            let is_whole = (self.read)(note.checked_add(4)?, &mut bytes) && changes()? == before;
            is_whole.then(|| postcard::from_bytes(&bytes).ok())?
        })
    }

    fn read_board(&self, board: u64, areas: &[Area]) -> Option<Stats> {
        let totals: Totals = self.note(board, offset_of!(Board, totals))?;
        let rows = self.word(board, offset_of!(Board, rows_used))?;
        let (mut pools, mut native) = (Vec::new(), totals.unlisted_bytes);
        for position in 0..Some(rows as usize).filter(|&rows| rows <= MAX_POOLS)? {
            let row = offset_of!(Board, rows) + position * size_of::<Row>();
            let pool: Pool = self.note(board, row + offset_of!(Row, pool))?;
            let objects = self.word(board, row + offset_of!(Row, peak_objects));
            let objects = objects.filter(|objects| objects >> SLOT_BITS == 0)?;
            native = native.saturating_add(match pool.blocks {
                Some(_) => {
                    self.word(board, row + offset_of!(Row, filled))?
                        .min(objects)
                        * u64::from(pool.stride_bytes)
                }
                None => {
                    let in_use = objects.saturating_sub(self.free_objects(pool.groups, objects));
                    in_use * block_bytes(pool.object_bytes.into(), totals.is_glibc)
                }
            });
            pools.push(pool.into_stats(objects));
        }
        pools.sort_by_key(|pool| pool.id);

        let [code, trampolines, metadata] = totals.jit_bytes.map(|it| it.min(self.rss_bytes));
        let image = totals.runtime_image[0]..totals.runtime_image[1];
        let [in_image, in_table, in_own] =
            [image, ranges::TABLE, ranges::OWN].map(|range| resident_bytes(areas, range));
        let claimed = areas
            .iter()
            .filter(|it| ranges::is_ours(it.0.range.clone()));
        let ours = claimed.map(|it| it.1).sum::<u64>() + in_image + in_table + code + trampolines;
        let pause = self.word(board, offset_of!(Board, longest_pause_nanoseconds))?;

        let mut stats = totals.counts.into_stats(self.id, pools);
        stats.ledger = Ledger {
            net_saved_bytes: (-(ours as i64)).saturating_add_unsigned(native),
            native_heap_bytes: native,
            overhead_bytes: Overhead {
                code,
                trampolines,
                metadata,
                runtime: (in_image + in_table + in_own).saturating_sub(metadata),
            },
            cpu_seconds: self.cpu_seconds,
            longest_pause_seconds: pause as f64 / 1e9,
            ..stats.ledger
        };
        let resident = Resident {
            now: self.rss_bytes,
            peak: self.peak_rss_bytes,
            in_files: self.file_bytes,
        };
        stats.memory = memory::divide(&stats.pools, resident, totals.large_block_bytes, 0);
        Some(stats)
    }

    /// `free` takes no lock, so the board cannot have this count. The groups at `address` have its bits.
    fn free_objects(&self, address: u64, objects: u64) -> u64 {
        let (groups, group_bytes) = (objects.div_ceil(GROUP), size_of::<Group>());
        let step = RUN_GROUPS * groups.div_ceil(RUN_GROUPS * MAX_RUNS).max(1);
        let (mut free, mut seen) = (0, 0);
        for first in (0..groups).step_by(step as usize) {
            let count = RUN_GROUPS.min(groups - first);
            let mut bytes = vec![0; count as usize * group_bytes];
            if (self.read)(address.wrapping_add(first * group_bytes as u64), &mut bytes) {
                let bits = (bytes.chunks(group_bytes))
                    .flat_map(|group| &group[offset_of!(Group, free)..][..size_of::<u64>()]);
                free += bits.map(|it| u64::from(it.count_ones())).sum::<u64>();
                seen += count;
            }
        }
        (free * groups).checked_div(seen).unwrap_or(0)
    }
}

/// The kernel may have merged a mapping in `range` with one beside it.
fn resident_bytes(areas: &[Area], range: Range<u64>) -> u64 {
    let within = |(mapping, resident): &Area| {
        let (start, end) = (mapping.range.start, mapping.range.end);
        (end.min(range.end).saturating_sub(start.max(range.start))).min(*resident)
    };
    areas.iter().map(within).sum()
}

#[cfg(test)]
mod tests;
