//! Where a pool's blocks are. Each starts at the same place in a cell, so that all of their cells are on one grid.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use emitter::descriptors::MAX_POOLS;

use super::Request;
use super::extents::Extents;
use super::grid::Grid;
use crate::policy::blocks::{is_churning, is_outsized, purged_from, room_to_grow};
use crate::store::Handle;

/// What `malloc` promises.
const ALIGNMENT: u64 = 16;

/// By pool, the block that was last resized, so that one which grows a cell at a time seldom needs the lock: its
/// offset and its usable size, each in units of [`ALIGNMENT`]. Only its owner can change what that says of it.
static RESIZED: [AtomicU64; MAX_POOLS] = [const { AtomicU64::new(0) }; _];

fn resized(pool: Handle) -> &'static AtomicU64 {
    &RESIZED[usize::from(pool.id) % MAX_POOLS]
}

fn offset_of(pool: Handle, address: u64) -> u64 {
    address.wrapping_sub(pool.first())
}

/// Whether the block at `address` is known to be right for `bytes` as it is. This needs no lock.
#[inline]
pub fn fits_at_once(pool: Handle, address: u64, bytes: u64) -> bool {
    let known = resized(pool).load(Relaxed);
    let (offset, usable) = ((known >> 32) * ALIGNMENT, (known as u32 as u64) * ALIGNMENT);
    offset == offset_of(pool, address) && (usable - usable / 32 + 1..=usable).contains(&bytes)
}

#[derive(Clone, Copy)]
struct Block {
    usable: u64,
    /// The length of its extent.
    room: u64,
}

pub struct Carving {
    pool: Handle,
    pub header_bytes: usize,
    /// From an extent's start to its block's.
    lead: u64,
    /// The size of its first block, and whether the others have had the same.
    pub first_bytes: u64,
    pub is_uniform: bool,
    extents: Extents,
    /// By the start of their extents.
    live: BTreeMap<u64, Block>,
    pub live_bytes: u64,
    allocated: u64,
    /// Nothing beyond this offset has been handed out.
    used: u64,
    /// About how much of what is free still has memory.
    unpurged: u64,
    /// The largest block that has taken the place of one of its size.
    reused: u64,
    last_freed: u64,
}

impl Carving {
    /// Blocks are placed so that a cell starts after their header, or as near as their alignment allows.
    pub fn new(pool: Handle, header_bytes: usize) -> Self {
        let miss = |lead: &u64| (lead + header_bytes as u64) % pool.stride() as u64;
        let leads = (0..2 * pool.stride() as u64).step_by(ALIGNMENT as usize);
        Self {
            pool,
            header_bytes,
            lead: leads.min_by_key(miss).unwrap_or(0),
            first_bytes: 0,
            is_uniform: true,
            extents: Extents::default(),
            live: BTreeMap::new(),
            live_bytes: 0,
            allocated: 0,
            used: 0,
            unpurged: 0,
            reused: 0,
            last_freed: 0,
        }
    }

    /// The extent for so many bytes: whole cells, and as many as keep the next one aligned.
    fn room_for(&self, bytes: u64) -> u64 {
        let stride = self.pool.stride() as u64;
        (self.lead + bytes).next_multiple_of(stride << u64::from(!stride.is_multiple_of(ALIGNMENT)))
    }

    fn address_of(&self, extent: u64) -> u64 {
        self.pool.first() + extent + self.lead
    }

    fn extent_of(&self, address: u64) -> u64 {
        offset_of(self.pool, address).wrapping_sub(self.lead)
    }

    /// The pool has been given its cells, after its one block was placed. Later blocks are placed like that.
    pub fn follow(&mut self, grid: Grid) {
        self.header_bytes = grid.header_bytes;
        self.extents = Extents::default();
        if let Some(&Block { usable, .. }) = self.live.get(&0) {
            let room = self.room_for(usable);
            self.extents.take(room);
            self.live.insert(0, Block { usable, room });
        }
    }

    /// Whether a large block is likely to have the same cells as those before it.
    pub fn suits(&self, request: Request) -> bool {
        let stride = self.pool.stride() as u64;
        let is_element =
            |it: usize| it == 1 || (it as u64).is_multiple_of(stride) || it < stride as usize;
        self.allocated == 0
            || request.bytes % stride == self.first_bytes % stride
                && request.zeroed.is_none_or(is_element)
    }

    /// A new block, and how many of its first bytes have been used before. If it `will_grow`, it gets room for that.
    pub fn take(&mut self, bytes: u64, will_grow: bool) -> (Range<u64>, u64) {
        let [usable, room] = if will_grow {
            room_to_grow(bytes)
        } else {
            [bytes; 2]
        };
        let (usable, room) = (
            usable.next_multiple_of(8),
            self.room_for(room.next_multiple_of(8)),
        );
        let start = self.extents.take(room).start;
        let stale = self.used.saturating_sub(start + self.lead).min(usable);
        self.live.insert(start, Block { usable, room });
        self.live_bytes += usable;
        self.used = self.used.max(start + self.lead + usable);
        self.unpurged = self.unpurged.saturating_sub(stale);
        if stale == usable && usable.abs_diff(self.last_freed) <= usable / 4 {
            self.reused = self.reused.max(usable);
        }
        if self.allocated == 0 {
            self.first_bytes = bytes;
        }
        self.is_uniform &= bytes == self.first_bytes;
        self.allocated += 1;
        (
            self.address_of(start)..self.address_of(start) + usable,
            stale,
        )
    }

    /// The block that starts at `address`.
    pub fn block(&self, address: u64) -> Option<Range<u64>> {
        (self.live.get(&self.extent_of(address))).map(|it| address..address + it.usable)
    }

    /// The block that `address` is in.
    pub fn block_around(&self, address: u64) -> Option<Range<u64>> {
        let (&start, _) = self.live.range(..=self.extent_of(address)).next_back()?;
        self.block(self.address_of(start))
            .filter(|it| it.contains(&address))
    }

    /// Frees the block at `address`, and returns it.
    pub fn give_back(&mut self, address: u64) -> Option<Range<u64>> {
        let start = self.extent_of(address);
        let Block { usable, room } = self.live.remove(&start)?;
        self.extents.give_back(start..start + room);
        self.live_bytes -= usable;
        self.unpurged += usable;
        self.last_freed = usable;
        resized(self.pool).store(0, Relaxed);
        Some(address..address + usable)
    }

    /// The size that the block at `address` would have for `bytes`. One that grows is likely to grow again.
    pub fn usable_for(&self, address: u64, bytes: u64) -> u64 {
        let before = self.block(address).map_or(0, |it| it.end - it.start);
        match bytes > before {
            true => room_to_grow(bytes)[0].next_multiple_of(ALIGNMENT),
            false => bytes.next_multiple_of(8),
        }
    }

    /// Makes the block at `address` so large where it is, and says whether there was room.
    pub fn resize(&mut self, address: u64, usable: u64) -> bool {
        let (start, room) = (self.extent_of(address), self.room_for(usable));
        let Some(block) = self.live.get_mut(&start) else {
            return false;
        };
        if usable < block.usable {
            self.extents.give_back(start + room..start + block.room);
            self.unpurged += block.usable - usable;
            block.room = room;
        } else if room > block.room {
            if !self.extents.take_at(start + block.room..start + room) {
                return false;
            }
            block.room = room;
        }
        self.live_bytes = self.live_bytes + usable - std::mem::replace(&mut block.usable, usable);
        self.used = self.used.max(start + self.lead + usable);
        let known = (offset_of(self.pool, address) / ALIGNMENT) << 32 | (usable / ALIGNMENT);
        resized(self.pool).store(known, Relaxed);
        true
    }

    pub fn is_outsized(&self, bytes: u64) -> bool {
        is_outsized(bytes, self.used)
    }

    pub fn is_churning(&self) -> bool {
        is_churning(self.allocated, self.live.len() as u64)
    }

    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    /// The free cells, as indices, if enough of them have memory. Any do if that is wanted `at_once`.
    pub fn take_purgeable(&mut self, at_once: bool) -> Vec<Range<u64>> {
        let least = if at_once {
            1
        } else {
            purged_from(self.extents.count(), self.reused)
        };
        if self.unpurged < least {
            return Vec::new();
        }
        self.unpurged = 0;
        let (stride, limit) = (self.pool.stride() as u64, self.pool.limit());
        let index = |offset: u64| (1 + offset.div_ceil(stride)).min(limit);
        (self
            .extents
            .free_below(self.used)
            .map(|it| index(it.start)..index(it.end)))
        .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{self, fixture};

    #[test]
    fn every_block_is_aligned_and_has_its_cells_on_the_grid() {
        let mut random = fastrand::Rng::with_seed(16);
        for (cell_bytes, header_bytes) in [(8, 0), (24, 0), (24, 8), (40, 16), (48, 32), (88, 80)] {
            let id = fixture::store().new_pool_of_blocks(Some(cell_bytes));
            let pool = store::get(id.expect("a number is free"));
            let (mut carving, mut blocks) =
                (Carving::new(pool, header_bytes), Vec::<Range<u64>>::new());
            for _ in 0..300 {
                let (nth, bytes) = (random.usize(..blocks.len().max(1)), random.u64(1025..9000));
                match random.u8(..4) {
                    0 if !blocks.is_empty() => {
                        assert_eq!(
                            carving.give_back(blocks[nth].start),
                            Some(blocks.swap_remove(nth))
                        );
                    }
                    1 if !blocks.is_empty() => {
                        let usable = carving.usable_for(blocks[nth].start, bytes);
                        if carving.resize(blocks[nth].start, usable) {
                            blocks[nth].end = blocks[nth].start + usable;
                            assert!(
                                usable >= bytes
                                    && !fits_at_once(pool, blocks[nth].start, usable + 1)
                            );
                        }
                    }
                    _ => blocks.push(carving.take(bytes, random.bool()).0),
                }
                blocks.sort_by_key(|it| it.start);
                assert!(blocks.windows(2).all(|it| it[0].end <= it[1].start));
                for block in &blocks {
                    assert_eq!(block.start % 16, 0);
                    assert_eq!(
                        (block.start + header_bytes as u64 - pool.first()) % cell_bytes as u64,
                        0
                    );
                    assert_eq!(carving.block_around(block.end - 1).as_ref(), Some(block));
                }
            }
        }
    }
}
