//! The values that hops cannot reach, which are kept aside.
//!
//! Each chunk has a hash table of its own, a *shelf*, so that none takes long to rebuild. Emitted code overwrites
//! the mark of an exception without a word, so a shelf has stale ones until it is tidied. The generic routines use
//! and fill shelves without the lock, which holds because a process with threads has no hops.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::{Field, MAX_OBJECT_BYTES};
use emitter::descriptors::HOP_EXCEPTION;

use super::chunks::chunk_of;
use super::{Handle, Home};
use crate::os::sys::address_of;
use crate::policy::hops::affords_exceptions;

/// A key is an object's index, above this many bits for the number of a word.
pub const WORD_BITS: u32 = (MAX_OBJECT_BYTES / 8).ilog2();
/// A search starts at `(low half of the key * MIX) >> SHIFT`, modulo the places of the shelf.
pub const MIX: u32 = 0x9e37_79b1;
pub const SHIFT: u32 = 12;

/// It is free while its key is 0.
#[repr(C)]
#[derive(Default)]
pub struct Place {
    pub key: Cell<u64>,
    pub value: Cell<u64>,
}

#[repr(C)]
#[derive(Default)]
pub struct Shelf {
    /// The address of its places, or 0 if it has none, and one less than their number.
    pub start: u64,
    pub mask: u64,
    /// How many more of them may be taken. Some stay free, where searches end.
    pub room: Cell<u64>,
    places: Box<[Place]>,
}

/// Where the generic routines find a pool's shelves.
#[repr(C)]
pub struct Directory {
    pub start: AtomicU64,
    pub len: AtomicU64,
}

pub struct Exceptions {
    pool: Handle,
    /// By chunk, as far as the last that has had any.
    shelves: Vec<Shelf>,
    /// What their places take.
    bytes: u64,
}

fn key_of(index: u64, offset: usize) -> u64 {
    (index << WORD_BITS) + offset as u64 / 8
}

impl Shelf {
    /// With room for half as many again, so that additions pay for the next rebuilding.
    fn for_so_many(count: usize) -> Self {
        let len = (2 * count).next_power_of_two().max(16);
        let places: Box<[Place]> = (0..len).map(|_| Place::default()).collect();
        Self {
            start: address_of(&places[0]),
            mask: len as u64 - 1,
            room: Cell::new(len as u64 / 4 * 3),
            places,
        }
    }

    /// The place that has `key`, or the free one that would.
    fn search(&self, key: u64) -> Option<&Place> {
        let first = ((key as u32).wrapping_mul(MIX) >> SHIFT) as usize;
        (first..first + self.places.len())
            .map(|it| &self.places[it & self.mask as usize])
            .find(|it| [key, 0].contains(&it.key.get()))
    }

    fn put(&self, key: u64, value: u64) -> Option<()> {
        let place = self.search(key)?;
        self.room
            .set(self.room.get().checked_sub((place.key.get() == 0).into())?);
        place.key.set(key);
        place.value.set(value);
        Some(())
    }
}

impl Exceptions {
    pub(super) fn new(pool: Handle) -> Self {
        Self {
            pool,
            shelves: Vec::new(),
            bytes: 0,
        }
    }

    /// The value that was last kept for the word at `offset` of an object, unless that has been tidied away.
    fn get(&self, index: u64, offset: usize) -> Option<u64> {
        let key = key_of(index, offset);
        let place = self.shelves.get(chunk_of(index) as usize)?.search(key)?;
        (place.key.get() == key).then(|| place.value.get())
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether the object at `index` has any, or has lately had.
    pub fn are_in(&self, index: u64) -> bool {
        let mut words = (0..self.pool.stride()).step_by(8);
        self.bytes > 0 && words.any(|offset| self.get(index, offset).is_some())
    }

    /// The value of a field that has the mark.
    pub fn marked(&self, index: u64, field: &Field) -> u64 {
        (self.get(index, field.start())).expect("a mark keeps its value")
    }

    /// Keeps a `value` that has no code in `field`, and gives the mark. Not unless that is a hop, and there is room.
    pub fn keep(&mut self, field: &Field, index: u64, value: u64) -> Option<u64> {
        field.is_hop().then_some(())?;
        let (key, chunk) = (key_of(index, field.start()), chunk_of(index) as usize);
        if chunk >= self.shelves.len() {
            self.shelves.resize_with(chunk + 1, Shelf::default);
            let directory = &self.pool.pool.shelves;
            directory.start.store(address_of(&self.shelves[0]), Relaxed);
            directory.len.store(self.shelves.len() as u64, Relaxed);
        }
        let fields = self.pool.generation()?.layout.fields();
        let hops = fields.iter().filter(|it| it.is_hop()).count() as u64 * self.pool.objects();
        affords_exceptions(self.bytes, hops).then_some(())?;
        if self.shelves[chunk].put(key, value).is_none() {
            self.rebuild(chunk, 1, |_| true);
            self.shelves[chunk].put(key, value)?;
        }
        Some(HOP_EXCEPTION.into())
    }

    /// Gives a chunk a shelf for the keys that it is to keep, and so many `more`.
    fn rebuild(&mut self, chunk: usize, more: usize, keeps: impl Fn(u64) -> bool) {
        let shelf = &mut self.shelves[chunk];
        let old = std::mem::take(shelf).places;
        let kept = Vec::from_iter(
            old.iter()
                .filter(|it| it.key.get() != 0 && keeps(it.key.get())),
        );
        if kept.len() + more > 0 {
            *shelf = Shelf::for_so_many(kept.len() + more);
        }
        for place in kept {
            (shelf.put(place.key.get(), place.value.get())).expect("it has room");
        }
        self.bytes = self.bytes + size_of_val(&*shelf.places) as u64 - size_of_val(&*old) as u64;
    }

    /// Drops what no record of a `chunk` is marked for, in its `home`.
    pub(super) fn tidy(&mut self, chunk: u64, home: Home) {
        let is_marked = |key: u64| {
            let (index, word) = (key >> WORD_BITS, (key % (1 << WORD_BITS)) as usize);
            (home.1.filter(|_| index < home.0.limit())).is_some_and(|generation| {
                let field = &generation.layout.overlapping(8 * word, 8)[0];
                let code = generation.record(index).0 + u64::from(field.record_offset);
                // SAFETY: a chunk is mapped in its home, as far as the limit.
                field.is_hop() && unsafe { (code as *const u8).read_volatile() } == HOP_EXCEPTION
            })
        };
        if chunk < self.shelves.len() as u64 {
            self.rebuild(chunk as usize, 0, is_marked);
        }
    }

    pub(super) fn are_full(&self, chunk: u64) -> bool {
        (self.shelves.get(chunk as usize)).is_some_and(|it| it.room.get() == 0)
    }
}
