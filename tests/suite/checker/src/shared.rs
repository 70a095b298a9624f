//! The memory that emitted code shares with the runtime, by address.

use crate::decode::{Memory, Reg, Segment};
use crate::subject::Subject;
use emitter::PoolId;
use emitter::descriptors::{
    GenerationDescriptor, Local, PALETTE_PLACES, PALETTES, PoolDescriptor, Scratch, TABLE_ADDRESS,
    Table, WindowEntry,
};
use std::mem::offset_of;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shared {
    Buffer(usize),
    Spill(Reg),
    Flags,
    Parked,
    Address,
    Misfit,
    Mask,
    ReturnedIndex,
    Cursors,
    Meter,

    Zero,
    Helper,
    /// The generic routines, with the bytes that each moves.
    Load(usize),
    Store(usize),
    Tick,
    Allocator,
    Hidden,
    Base(PoolId),
    First(PoolId),
    Inverse(PoolId),
    Reciprocal(PoolId),
    Reach(PoolId),
    Groups,
    WindowDeltas,
    WindowStarts,
    WindowCodes,
    Palette(u8),
    /// Of the generation that the region was emitted for.
    Limit(PoolId),
    PoolBase(PoolId),
}

impl Shared {
    pub fn at(memory: &Memory, subject: &Subject) -> Option<Self> {
        let from = |start: i64| usize::try_from(memory.displacement.checked_sub(start)?).ok();
        match memory.segment {
            Segment::Fs if memory.registers() == 0 => Self::local(from(subject.scratch.into())?),
            Segment::Flat => {
                let found = Self::in_table(from(TABLE_ADDRESS as i64)?, subject)?;
                let is_array = matches!(
                    found,
                    Self::Hidden | Self::WindowDeltas | Self::WindowStarts | Self::WindowCodes
                );
                match found {
                    Self::Palette(_) => {
                        (memory.base.is_none() && memory.scale == 8).then_some(found)
                    }
                    _ => (is_array == (memory.registers() != 0)).then_some(found),
                }
            }
            _ => None,
        }
    }

    fn local(offset: usize) -> Option<Self> {
        let within = |start: usize, len: usize| offset.checked_sub(start).filter(|&it| it < len);
        if let Some(at) = within(offset_of!(Scratch, buffer), 64) {
            return Some(Self::Buffer(at));
        }
        if let Some(at) = within(offset_of!(Scratch, spills), 128) {
            return (at % 8 == 0).then_some(Self::Spill(at / 8));
        }
        let single = [
            (offset_of!(Scratch, flags), Self::Flags),
            (offset_of!(Scratch, parked), Self::Parked),
            (offset_of!(Scratch, address), Self::Address),
            (offset_of!(Scratch, misfit), Self::Misfit),
            (offset_of!(Scratch, mask), Self::Mask),
            (offset_of!(Scratch, returned_index), Self::ReturnedIndex),
            (offset_of!(Local, cursors), Self::Cursors),
            (offset_of!(Local, meter), Self::Meter),
        ];
        lookup(&single, offset)
    }

    fn in_table(offset: usize, subject: &Subject) -> Option<Self> {
        let element = |start: usize, size: usize| {
            let distance = offset.checked_sub(start)?;
            Some((distance / size, distance % size))
        };
        if let Some((palette, place)) = element(offset_of!(Table, palettes), 8 * PALETTE_PLACES) {
            return (palette < PALETTES && place == 0).then_some(Self::Palette(palette as u8));
        }
        let generation = element(
            offset_of!(Table, generations),
            size_of::<GenerationDescriptor>(),
        );
        if let Some((number, field)) = generation {
            let mut used = subject.region.generations.iter();
            let pool = used.find(|it| it.1 as usize == number)?.0;
            let fields = [
                (offset_of!(GenerationDescriptor, limit), Self::Limit(pool)),
                (
                    offset_of!(GenerationDescriptor, pool_base),
                    Self::PoolBase(pool),
                ),
            ];
            return lookup(&fields, field);
        }
        if let Some((pool, field)) = element(offset_of!(Table, pools), size_of::<PoolDescriptor>())
            && let pool = pool as PoolId
            && subject.strides.contains_key(&pool)
        {
            let fields = [
                (offset_of!(PoolDescriptor, base), Self::Base(pool)),
                (offset_of!(PoolDescriptor, first), Self::First(pool)),
                (offset_of!(PoolDescriptor, inverse), Self::Inverse(pool)),
                (
                    offset_of!(PoolDescriptor, reciprocal),
                    Self::Reciprocal(pool),
                ),
                (offset_of!(PoolDescriptor, reach), Self::Reach(pool)),
                (offset_of!(PoolDescriptor, groups), Self::Groups),
            ];
            return lookup(&fields, field);
        }
        if (offset_of!(Table, allocators)..offset_of!(Table, hidden)).contains(&offset) {
            return Some(Self::Allocator);
        }
        if let Some((power @ ..=6, 0)) = element(offset_of!(Table, routines.loads), 8) {
            return Some(Self::Load(1 << power));
        }
        if let Some((power @ ..=6, 0)) = element(offset_of!(Table, routines.stores), 8) {
            return Some(Self::Store(1 << power));
        }
        let windows = offset_of!(Table, window_entries);
        let single = [
            (offset_of!(Table, zero), Self::Zero),
            (offset_of!(Table, helper), Self::Helper),
            (offset_of!(Table, routines.tick), Self::Tick),
            (offset_of!(Table, hidden), Self::Hidden),
            (offset_of!(Table, window_deltas), Self::WindowDeltas),
            (windows + offset_of!(WindowEntry, start), Self::WindowStarts),
            (
                windows + offset_of!(WindowEntry, first_code),
                Self::WindowCodes,
            ),
        ];
        lookup(&single, offset)
    }
}

fn lookup(places: &[(usize, Shared)], offset: usize) -> Option<Shared> {
    places.iter().find(|it| it.0 == offset).map(|it| it.1)
}
