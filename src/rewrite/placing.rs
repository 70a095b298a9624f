//! Gathers the regions' hot parts into one section, their cold parts into another, and their tables
//! into a third.
//!
//! A region is emitted in one piece, so each of its relative operands is aimed again. Its tables
//! hold no addresses, and are only moved.

use std::collections::BTreeMap;

use emitter::{Fact, Region};
use iced_x86::{Decoder, DecoderOptions, OpKind};
use runtime::standalone::{Catalogue, Listed, Stored};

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

/// Where a region was emitted, and where its three parts go.
struct Move {
    origin: u64,
    /// The parts' first offsets in the region's code, and its length.
    bounds: [usize; 4],
    starts: [u64; 3],
}

impl Move {
    fn address_of(&self, offset: usize) -> u64 {
        let part = self.bounds[1..3].partition_point(|&bound| bound <= offset);
        self.starts[part] + (offset - self.bounds[part]) as u64
    }

    fn target(&self, old: u64) -> u64 {
        match old.wrapping_sub(self.origin) as usize {
            offset if offset < self.bounds[3] => self.address_of(offset),
            _ => old,
        }
    }

    /// The region's code with its operands aimed again, if they all still reach.
    fn aim(&self, region: &Region) -> Option<Vec<u8>> {
        let mut code = region.code.clone();
        let instructions = &region.code[..region.tables];
        let mut decoder = Decoder::with_ip(64, instructions, self.origin, DecoderOptions::NONE);
        while decoder.can_decode() {
            let offset = decoder.position();
            let instruction = Some(decoder.decode()).filter(|it| !it.is_invalid())?;
            let constants = decoder.get_constant_offsets(&instruction);
            let (target, at, size) = if instruction.op0_kind() == OpKind::NearBranch64 {
                let target = instruction.near_branch_target();
                (
                    target,
                    constants.immediate_offset(),
                    constants.immediate_size(),
                )
            } else if instruction.is_ip_rel_memory_operand() {
                (
                    instruction.ip_rel_memory_address(),
                    constants.displacement_offset(),
                    4,
                )
            } else {
                continue;
            };
            let end = self.address_of(offset) + instruction.len() as u64;
            let distance = self.target(target).wrapping_sub(end);
            (analysis::layout::sign_extend(distance, size) == distance as i64).then_some(())?;
            code[offset + at..][..size].copy_from_slice(&distance.to_le_bytes()[..size]);
        }
        Some(code)
    }

    /// Makes every offset count from the hot part's new start.
    fn renumber(&self, stored: &mut Stored) {
        let moved = |offset: usize| (self.address_of(offset) - self.starts[0]) as usize;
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

/// Every region was emitted for `origin`, which is where the hot section starts.
pub fn place(origin: u64, regions: Vec<Stored>, facts: &BTreeMap<u64, Fact>) -> Code {
    // A cold part is never empty, so that each has an address of its own in the catalogue.
    let room = |region: &Region| {
        let hot = region.cold.next_multiple_of(REGION_ALIGN as usize);
        [
            hot,
            (region.tables - region.cold).max(1),
            region.code.len() - region.tables,
        ]
    };
    let total = |part: usize| {
        regions
            .iter()
            .map(|it| room(&it.region)[part] as u64)
            .sum::<u64>()
    };
    let sections = [origin, origin + total(0), origin + total(0) + total(1)];
    let mut parts: [Vec<u8>; 3] = Default::default();
    let (mut placed, mut entries) = (Vec::new(), Vec::new());
    for mut stored in regions {
        let region = &stored.region;
        let moving = Move {
            origin,
            bounds: [0, region.cold, region.tables, region.code.len()],
            starts: [0, 1, 2].map(|part| sections[part] + parts[part].len() as u64),
        };
        let code = moving.aim(region);
        for (part, (section, room)) in parts.iter_mut().zip(room(region)).enumerate() {
            let end = section.len() + room;
            let range = moving.bounds[part]..moving.bounds[part + 1];
            section.extend(code.as_ref().map_or(&[][..], |code| &code[range]));
            section.resize(end, HALT);
        }
        if code.is_some() {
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
                hot: starts[0],
                cold: starts[1],
                generations: generations.clone(),
                stored,
            })
            .collect(),
        accesses,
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
