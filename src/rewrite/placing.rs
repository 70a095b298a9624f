//! Gathers the regions' hot parts into one section, their cold parts into another, and their tables
//! into a third.
//!
//! A region is emitted in one piece, so each of its relative operands is aimed again. Its tables
//! hold no addresses, and are only moved.

use std::collections::BTreeMap;

use emitter::{Fact, Link, Region};
use lifter::elf::FileAddress;
use runtime::standalone::{Catalogue, Listed, Stored};

use super::transfers::Transfers;

pub const REGION_ALIGN: u64 = 32;
const HALT: u8 = 0xf4;

/// The three sections, which follow one another, and their [`Catalogue`].
#[derive(Default)]
pub struct Code {
    pub hot: Vec<u8>,
    pub cold: Vec<u8>,
    pub tables: Vec<u8>,
    pub catalogue: Vec<u8>,
    pub regions: usize,
    /// How many instructions are entries.
    pub entries: usize,
}

/// A region, and its relative operands.
pub type Unplaced = (Stored, Vec<Link>);

/// Where a region's three parts go.
struct Move {
    /// The parts' first offsets in the region's code, and its length.
    bounds: [usize; 4],
    starts: [FileAddress; 3],
}

impl Move {
    fn address_of(&self, offset: usize) -> u64 {
        let part = self.bounds[1..3].partition_point(|&bound| bound <= offset);
        self.starts[part].0 + (offset - self.bounds[part]) as u64
    }

    /// Makes every offset count from the hot part's new start.
    fn renumber(&self, stored: &mut Stored) {
        let moved = |offset: usize| (self.address_of(offset) - self.starts[0].0) as usize;
        let region = &mut stored.region;
        let short = (region.snapshots.iter_mut().map(|it| &mut it.offset))
            .chain(region.traps.iter_mut().map(|trap| &mut trap.0));
        short.for_each(|offset| *offset = moved(*offset as usize) as u32);
        let long = (region.entries.iter_mut())
            .chain(stored.relocations.iter_mut().map(|it| &mut it.0))
            .chain([&mut region.cold, &mut region.tables]);
        long.for_each(|offset| *offset = moved(*offset));
        region.code = Vec::new();
    }
}

/// `origin` is where the hot section starts.
pub fn place(
    origin: FileAddress,
    regions: Vec<Unplaced>,
    facts: &BTreeMap<u64, Fact>,
    transfers: &Transfers,
) -> Code {
    // A cold part is never empty, so that each has an address of its own in the catalogue.
    let room = |region: &Region| {
        let hot = region.cold.next_multiple_of(REGION_ALIGN as usize);
        let cold = (region.tables - region.cold).max(1);
        [hot, cold, region.code.len() - region.tables]
    };
    let rooms = regions.iter().map(|it| room(&it.0.region));
    let total = |part: usize| rooms.clone().map(|it| it[part] as u64).sum::<u64>();
    let sections = [0, total(0), total(0) + total(1)].map(|start| origin.0 + start);
    let mut parts: [Vec<u8>; 3] = Default::default();
    let (mut placed, mut entries) = (Vec::new(), Vec::new());
    for (mut stored, links) in regions {
        let region = &mut stored.region;
        let moving = Move {
            bounds: [0, region.cold, region.tables, region.code.len()],
            starts: [0, 1, 2].map(|part| FileAddress(sections[part] + parts[part].len() as u64)),
        };
        let aim = |link: &Link| link.aim(&mut region.code, |offset| moving.address_of(offset));
        let reaches = links.iter().try_for_each(aim).is_ok();
        for (part, (section, room)) in parts.iter_mut().zip(room(region)).enumerate() {
            let end = section.len() + room;
            let range = moving.bounds[part]..moving.bounds[part + 1];
            section.extend(if reaches { &region.code[range] } else { &[] });
            section.resize(end, HALT);
        }
        if reaches {
            moving.renumber(&mut stored);
            entries.extend(stored.entries.iter().map(|&entry| (entry, placed.len())));
            let bytes = postcard::to_allocvec(&stored).expect("a region is plain data");
            placed.push((moving.starts, stored.region.generations, bytes));
        }
    }
    entries.sort_unstable();
    let mut accesses = Vec::new();
    for (&address, fact) in facts {
        for (pool, offsets) in fact.accesses() {
            accesses.extend(offsets.iter().map(|&offset| (address, pool, offset)));
        }
    }
    accesses.sort_unstable();
    let catalogue = Catalogue {
        entries,
        regions: (placed.iter())
            .map(|(starts, generations, stored)| Listed {
                hot: starts[0].0,
                cold: starts[1].0,
                generations: generations.clone(),
                stored,
            })
            .collect(),
        accesses,
        destinations: (transfers.destinations.iter())
            .flat_map(|(&call, all)| all.iter().map(move |it| (call, it.address)))
            .collect(),
    };
    let [hot, cold, tables] = parts;
    Code {
        hot,
        cold,
        tables,
        regions: placed.len(),
        entries: catalogue.entries.chunk_by(|a, b| a.0 == b.0).count(),
        catalogue: postcard::to_allocvec(&catalogue).expect("a catalogue is plain data"),
    }
}
