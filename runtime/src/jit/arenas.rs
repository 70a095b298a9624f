//! The mappings that hold emitted code. No address in them is used twice.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::os::{executable, sys};
use crate::policy;

struct Arena {
    /// What is before `kept` has been flushed.
    kept: u64,
    unused: Range<u64>,
    /// Its code is never flushed.
    is_lasting: bool,
}

/// By their starts.
#[derive(Default)]
pub struct Arenas(BTreeMap<u64, Arena>);

impl Arenas {
    /// For code that has come with the program.
    pub fn add_full(&mut self, code: Range<u64>) {
        let arena = Arena {
            kept: code.end,
            unused: code.end..code.end,
            is_lasting: true,
        };
        self.0.insert(code.start, arena);
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        (self.0.iter()).map(|(&start, arena)| start..sys::page_up(arena.unused.end))
    }

    fn around(&self, address: u64) -> Option<&Arena> {
        let (_, arena) = self.0.range(..=address).next_back()?;
        (address < arena.unused.end).then_some(arena)
    }

    pub fn hold(&self, address: u64) -> bool {
        self.around(address).is_some()
    }

    pub fn have_flushed(&self, address: u64) -> bool {
        (self.around(address)).is_some_and(|arena| !arena.is_lasting && address < arena.kept)
    }

    /// At least `len` unused bytes that can reach the code at `address`. `emitted` is all code so far.
    pub fn room_near(
        &mut self,
        address: u64,
        len: u64,
        is_lasting: bool,
        emitted: u64,
    ) -> Option<Range<u64>> {
        let near = || (self.0.iter()).filter(|it| executable::is_near(it.1.unused.start, address));
        let is_usable =
            |it: &&Arena| it.is_lasting == is_lasting && it.unused.start + len <= it.unused.end;
        if let Some(arena) = near().map(|it| it.1).find(is_usable) {
            return Some(arena.unused.clone());
        }
        let len = sys::page_up(len).max(policy::code::arena_bytes(if is_lasting {
            0
        } else {
            emitted
        }));
        // Next to another, since few of the places that are tried otherwise are free for long.
        let adjacent = near()
            .filter_map(|it| it.0.checked_sub(len))
            .filter(|&it| executable::is_near(it, address));
        let start = (adjacent
            .take(1)
            .find_map(|start| executable::map_code(start, len)))
        .or_else(|| executable::map_code_near(address, len))?;
        self.0.insert(
            start,
            Arena {
                kept: start,
                unused: start..start + len,
                is_lasting,
            },
        );
        Some(start..start + len)
    }

    /// Takes the start of some room.
    pub fn take(&mut self, origin: u64, len: u64, alignment: u64) {
        let (_, arena) = self
            .0
            .range_mut(..=origin)
            .next_back()
            .expect("room is in an arena");
        arena.unused.start = (origin + len).next_multiple_of(alignment);
    }

    /// Returns the pages of all the code that is not lasting, and that has not been flushed before.
    pub fn flush(&mut self) -> Vec<Range<u64>> {
        let flush = |arena: &mut Arena| {
            arena.unused.start = sys::page_up(arena.unused.start);
            std::mem::replace(&mut arena.kept, arena.unused.start)..arena.kept
        };
        (self.0.values_mut().filter(|it| !it.is_lasting).map(flush))
            .filter(|it| !it.is_empty())
            .collect()
    }

    /// The memory of the code that has not been flushed.
    pub fn bytes(&self) -> u64 {
        self.0
            .values()
            .map(|it| sys::page_up(it.unused.start - it.kept))
            .sum()
    }
}
