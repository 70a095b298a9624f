//! Moves a pool's objects from one view to another.
//!
//! Every switch freezes the old view, fills the new one chunk by chunk while dropping the old,
//! and lets the new one be written only when nothing of the old can be read. Threads that touch
//! the pool meanwhile fault and wait for the lock; none is stopped.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use analysis::layout::{Encoding, Field, Layout};
use analysis::reason::Reason;
use emitter::PoolId;
use emitter::descriptors::MAX_GENERATIONS;

use super::growth::SLACK;
use super::{GROUP, Generation, Handle, STAGING, View, codec, table};
use crate::engine::{EPOCH, Engine};
use crate::stats::{Event, Switch};
use crate::sys::{self, HUGE_PAGE};
use crate::{room, thread};

/// The stats keep no more events than this.
const MAX_EVENTS: usize = 4096;
/// A switch needs at most one part in this many of the wide view for its own lists.
pub(super) const LIVE_SHARE: u64 = 64;
/// What a new view grows by at a time, where there is no room for both views at once.
const TIGHT_STEP: u64 = 256 << 10;

/// Where the fields of a pool's objects are in some view.
#[derive(Clone, Copy)]
struct Place {
    /// Of index 0.
    base: u64,
    step: u64,
}

impl Place {
    fn of(self, index: u64) -> u64 {
        self.base.wrapping_add(index * self.step)
    }
}

impl Generation {
    fn place(&self) -> Place {
        Place {
            base: self.pool_base,
            step: self.layout.record_bytes() as u64,
        }
    }
}

/// The wide view, seen as a layout of raw words.
fn wide_fields(stride: usize) -> Vec<Field> {
    (0..stride)
        .step_by(8)
        .map(|offset| Field {
            record_offset: offset as u16,
            ..Field::new(offset, 8, Encoding::Raw)
        })
        .collect()
}

/// Turns objects from one set of fields into another, a group and a word at a time, so that each
/// inner loop has one encoding and stays in the cache.
struct Converter {
    /// Bytes that stay as they are: (from, to, how many).
    copies: Vec<(u64, u64, usize)>,
    /// The old and new fields of each other word.
    words: Vec<(Vec<Field>, Vec<Field>)>,
}

impl Converter {
    fn new(from: &[Field], to: &[Field]) -> Self {
        let words = |fields| <[Field]>::chunk_by(fields, |a, b| a.offset / 8 == b.offset / 8);
        let (mut copies, mut changed) = (Vec::new(), Vec::new());
        for (old, new) in words(from).zip(words(to)) {
            let same = |(old, new): (&Field, &Field)| {
                old.size == new.size && keeps_codes(old.encoding, new.encoding)
            };
            if old.len() == new.len() && old.iter().zip(new).all(same) {
                let stored = old.iter().zip(new).filter(|(old, _)| old.bytes() > 0);
                copies.extend(stored.map(|(old, new)| {
                    (
                        u64::from(old.record_offset),
                        u64::from(new.record_offset),
                        old.bytes(),
                    )
                }));
            } else {
                changed.push((old.to_vec(), new.to_vec()));
            }
        }
        copies.sort_unstable();
        copies.dedup_by(|next, run| {
            let adjacent = (run.0 + run.2 as u64, run.1 + run.2 as u64) == (next.0, next.1);
            run.2 += if adjacent { next.2 } else { 0 };
            adjacent
        });
        Self {
            copies,
            words: changed,
        }
    }

    fn changes_nothing(&self) -> bool {
        self.words.is_empty() && self.copies.iter().all(|copy| copy.0 == copy.1)
    }

    /// Objects that are not `live` get zeros where a word changes.
    ///
    /// # Safety
    /// Both places must be mapped for `indices`, which lie in one group, and `to` must hold zeros.
    unsafe fn convert(&self, from: Place, to: Place, indices: Range<u64>, live: u64) {
        for &(source, target, len) in &self.copies {
            // SAFETY: the caller's.
            unsafe {
                copy_column(
                    from.of(indices.start) + source,
                    from.step,
                    to.of(indices.start) + target,
                    to.step,
                    len,
                    indices.end - indices.start,
                )
            };
        }
        for (old, new) in &self.words {
            let mut words = [0; GROUP as usize];
            let words = &mut words[..(indices.end - indices.start) as usize];
            for field in old {
                let address = from.of(indices.start) + u64::from(field.record_offset);
                // SAFETY: the caller's; a view can be read 8 bytes at a time.
                let code = |row: u64| unsafe {
                    ((address + row * from.step) as *const u64).read_unaligned()
                };
                codec::decode_column(field, code, words);
            }
            let mut dead = !live >> (indices.start % GROUP);
            while dead != 0 {
                if let Some(word) = words.get_mut(dead.trailing_zeros() as usize) {
                    *word = 0;
                }
                dead &= dead - 1;
            }
            for field in new.iter().filter(|field| field.bytes() > 0) {
                let mut codes = [0; GROUP as usize];
                codec::encode_column(field, words, &mut codes).unwrap_or_else(|| {
                    sys::die("a value does not fit the layout that was chosen for it")
                });
                let address = to.of(indices.start) + u64::from(field.record_offset);
                let (first, count) = (codes.as_ptr() as u64, words.len() as u64);
                // SAFETY: the caller's.
                unsafe { copy_column(first, 8, address, to.step, field.bytes(), count) };
            }
        }
    }
}

fn keeps_codes(old: Encoding, new: Encoding) -> bool {
    match old {
        Encoding::Index { target, bytes, .. } => {
            old == new
                || new
                    == Encoding::Index {
                        target,
                        bytes,
                        outliers: true,
                    }
        }
        _ => old == new,
    }
}

/// Copies `len` bytes `count` times, at these steps.
///
/// # Safety
/// All of that must be mapped.
unsafe fn copy_column(from: u64, from_step: u64, to: u64, to_step: u64, len: usize, count: u64) {
    let size = 1 << len.ilog2().min(4);
    for offset in (0..len)
        .step_by(size)
        .map(|offset| offset.min(len - size) as u64)
    {
        macro_rules! copy {
            ($unit:ty) => {
                for row in 0..count {
                    // SAFETY: the caller's.
                    unsafe {
                        ((to + offset + row * to_step) as *mut $unit).write_unaligned(
                            ((from + offset + row * from_step) as *const $unit).read_unaligned(),
                        )
                    };
                }
            };
        }
        match size {
            1 => copy!(u8),
            2 => copy!(u16),
            4 => copy!(u32),
            8 => copy!(u64),
            _ => copy!(u128),
        }
    }
}

impl Handle {
    fn place(self) -> Place {
        self.generation().map_or(
            Place {
                base: self.base(),
                step: self.stride() as u64,
            },
            Generation::place,
        )
    }

    fn fields(self) -> Vec<Field> {
        self.generation().map_or_else(
            || wide_fields(self.stride()),
            |generation| generation.layout.fields().to_vec(),
        )
    }

    fn set_hidden(self, hidden: bool) {
        table().hidden[usize::from(self.id)].store(hidden.into(), SeqCst);
    }
}

/// A pool that nothing can write to, and which of its objects hold values, by group.
pub struct Frozen {
    pool: Handle,
    pub live: Vec<u64>,
}

impl Frozen {
    fn indices(number: u64) -> Range<u64> {
        (number * GROUP).max(1)..(number + 1) * GROUP
    }

    /// Moves the objects out of the `old` view, which goes, and leaves the `new` one mapped to `end`.
    fn move_objects(&self, mut old: View, new: &mut View, end: u64, to: Place, fields: &[Field]) {
        let (converter, from) = (
            Converter::new(&self.pool.fields(), fields),
            self.pool.place(),
        );
        let stretch = |new: &mut View, end: u64| {
            (new.stretch_to(end))
                .unwrap_or_else(|| sys::die("out of memory while switching a pool"))
        };
        for (number, &live) in (0..).zip(&self.live).filter(|(_, live)| **live != 0) {
            let indices = Self::indices(number);
            old.drop_below(from.of(indices.start) & !(HUGE_PAGE - 1));
            if to.of(indices.end) > new.end {
                old.drop_below(from.of(indices.start));
                stretch(new, end.min(to.of(indices.end) + TIGHT_STEP));
            }
            // SAFETY: both views cover the group, and the new one is fresh.
            unsafe { converter.convert(from, to, indices, live) };
        }
        old.drop_below(old.end);
        stretch(new, end);
    }
}

impl Engine {
    pub(super) fn freeze(&mut self, pool: Handle) -> Frozen {
        room::release();
        EPOCH.fetch_add(1, SeqCst);
        pool.set_hidden(true);
        if let Some(generation) = pool.generation() {
            table().generations[generation.number as usize]
                .limit
                .store(0, SeqCst);
        }
        self.state(pool.id).view.protect(libc::PROT_READ);
        // Freed objects count as live: programs do read them, and get away with it.
        let (cursor, unclaimed) = thread::unclaimed(pool.id);
        let live = |number: u64| {
            let fresh = if pool.address(number * GROUP) == cursor && pool.generation().is_none() {
                unclaimed
            } else {
                0
            };
            if pool.group(number).swept.load(Relaxed) {
                0
            } else {
                !fresh & !u64::from(number == 0)
            }
        };
        Frozen {
            pool,
            live: (0..pool.groups_used()).map(live).collect(),
        }
    }

    /// Lets a wide pool that was frozen carry on as it is.
    pub(super) fn thaw(&mut self, Frozen { pool, .. }: Frozen) {
        self.state(pool.id).view.protect(sys::READ_WRITE);
        pool.set_hidden(false);
        EPOCH.fetch_add(1, SeqCst);
    }

    /// Moves a frozen pool into new records, or gives it back if there is no room for them.
    pub(super) fn pack(&mut self, frozen: Frozen, layout: Layout) -> Result<(), Frozen> {
        let (pool, number) = (frozen.pool, self.space.next_generation);
        let record_bytes = layout.record_bytes() as u64;
        let reserved = (number < MAX_GENERATIONS as u32)
            .then(|| self.reserve_records(pool, record_bytes).ok());
        let Some((mut view, capacity)) = reserved.flatten() else {
            return Err(frozen);
        };
        self.space.next_generation += 1;
        let number = self.reserved_generation(pool.id, &layout).unwrap_or(number);
        let fields = layout.fields();
        let generation: &Generation = Box::leak(Box::new(Generation {
            number,
            pool_base: view.start - record_bytes,
            capacity,
            first_fields: (0..layout.stride())
                .step_by(8)
                .map(|offset| fields.partition_point(|field| field.start() < offset) as u16)
                .collect(),
            keeps_zero: fields.iter().all(|field| field.constant() == 0),
            layout,
        }));

        let (fields, end) = (
            generation.layout.fields(),
            generation.record(pool.limit()) + SLACK,
        );
        let end = end.max(view.start);
        let mut old = self.state(pool.id).view;
        let same_records = pool.generation().is_some()
            && pool.place().step == record_bytes
            && Converter::new(&pool.fields(), fields).changes_nothing();
        if view.grow_to(end).is_some() && same_records && old.move_into(view).is_some() {
            old.drop_below(old.end);
        } else {
            frozen.move_objects(old, &mut view, end, generation.place(), fields);
        }
        self.state(pool.id).view = view;

        let descriptor = &table().generations[number as usize];
        descriptor.pool_base.store(generation.pool_base, Relaxed);
        descriptor.limit.store(pool.limit(), Release);
        self.state(pool.id).last_layout = Some(&generation.layout);
        self.publish(pool, std::ptr::from_ref(generation).cast_mut());
        Ok(())
    }

    /// Refills the wide view of a frozen pool. It is filled elsewhere, and moved in whole.
    pub(super) fn unpack(&mut self, frozen: Frozen) {
        let pool = frozen.pool;
        let wide = View {
            start: pool.base(),
            end: sys::page_up(pool.address(pool.limit())),
        };
        let old = std::mem::replace(&mut self.state(pool.id).view, wide);
        let mut staged = View::empty(STAGING.start + wide.start % HUGE_PAGE);
        let (len, end) = (wide.len(), staged.start + wide.len());
        let to = Place {
            base: staged.start,
            step: pool.stride() as u64,
        };
        staged.grow_to(end);
        frozen.move_objects(old, &mut staged, end, to, &wide_fields(pool.stride()));
        let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as u64;
        let arguments = [staged.start, len, len, flags, wide.start];
        // SAFETY: nothing is mapped in a hidden view, and nothing of the records can be read.
        if len > 0 && unsafe { sys::call(libc::SYS_mremap, arguments) } < 0 {
            sys::die("out of memory while switching a pool");
        }
        self.publish(pool, std::ptr::null_mut());
        pool.set_hidden(false);
    }

    fn publish(&mut self, pool: Handle, generation: *mut Generation) {
        pool.pool.generation.store(generation, SeqCst);
        EPOCH.fetch_add(1, SeqCst);
        self.code.retire_pool(pool.id);
    }

    pub(super) fn log(&mut self, pool: PoolId, kind: Switch, offset: Option<usize>) {
        if self.events.len() < MAX_EVENTS {
            self.events.push(Event {
                seconds: sys::seconds() - self.started,
                pool,
                kind,
                offset,
            });
        }
    }

    /// Makes `id` wide. It may be compressed again unless `reason` is lasting.
    pub fn expand(&mut self, id: PoolId, reason: Reason) {
        let pool = super::get(id);
        if pool.generation().is_some() {
            self.state(id).stays_wide = Some(reason);
            self.state(id).expansions += 1;
            self.log(id, Switch::Expand, None);
            let frozen = self.freeze(pool);
            self.unpack(frozen);
        }
    }

    /// Keeps `id` wide for good, because the kernel is about to get an address in it.
    pub fn pin(&mut self, id: PoolId) {
        self.expand(id, Reason::SystemCall);
        let stays_wide = &mut self.state(id).stays_wide;
        *stays_wide = stays_wide
            .filter(|reason| reason.is_lasting())
            .or(Some(Reason::SystemCall));
        super::get(id).pool.pinned.store(true, Release);
    }
}
