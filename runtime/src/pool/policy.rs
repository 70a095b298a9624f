//! When a pool is compressed, with what layout, and when that layout widens or is given up.

use analysis::layout::{Census, Demand, Encoding, Field, Heap, Layout, WINDOW_BITS};
use analysis::reason::Reason;
use emitter::PoolId;
use emitter::descriptors::OUTLIER_BIT;

use super::switch::{Frozen, LIVE_SHARE};
use super::{GROUP, Handle, codec};
use crate::config::Mode;
use crate::engine::Engine;
use crate::stats::Switch;
use crate::sys;

/// Pointers into a pool this large are too common to be outliers.
const LARGE_POOL: u64 = 256 << 10;
/// The windows that one word may spend on stored values that are no addresses.
const MAX_STRAYS: u8 = 16;
/// A word is raw well before this, so only a demand that no layout meets gets here.
const MAX_WIDENINGS: u8 = 24;
/// The widenings in all that a process has before pools smaller than [`YOUNG_POOL`] stay wide.
const EAGER_WIDENINGS: u64 = 64;
/// A threshold below this lets a pool be compressed within its first page.
const EAGER_THRESHOLD: u64 = sys::PAGE;
const YOUNG_POOL: u64 = 128 << 10;

/// What the governor takes a fault and an access by the slow path to cost, in seconds.
const FAULT_COST: f64 = 4e-6;
const SLOW_ACCESS_COST: f64 = 80e-9;
/// What all pools together may spend on those. Beyond it, each may only spend a price for every
/// byte that it saves.
const FREE_SECONDS: f64 = 0.03;
const AFFORDABLE_SHARE: f64 = 0.1;
const SECONDS_PER_BYTE: f64 = 4e-9;

pub(super) struct LiveHeap {
    short_indices: bool,
    /// Pools are large by the time that they are compressed.
    mature: bool,
}

impl Heap for LiveHeap {
    fn pool_at(&self, address: u64) -> Option<u16> {
        super::containing(address)
            .filter(|pool| pool.index_of(address).is_some())
            .map(|pool| pool.id)
    }

    fn index_bytes(&self, pool: u16) -> u8 {
        let pool = super::get(pool);
        match pool.limit() {
            // Such as the document that every node belongs to. It would have grown by now.
            ..=0x100 if self.mature && pool.groups_used() <= 1 => 1,
            ..=0x10000 if self.short_indices => 2,
            _ => 4,
        }
    }

    fn is_large(&self, pool: u16) -> bool {
        super::get(pool).wide_bytes() >= LARGE_POOL
    }

    fn is_mapped(&self, address: u64) -> bool {
        super::containing(address).map_or_else(
            || sys::is_mapped(address),
            |pool| (pool.base()..=pool.address(pool.limit())).contains(&address),
        )
    }
}

impl Engine {
    pub(super) fn heap(&self) -> LiveHeap {
        LiveHeap {
            short_indices: self.config.short_indices,
            mature: self.config.threshold >= LARGE_POOL && !self.skips_threshold(),
        }
    }

    pub(super) fn obstacle(&self, id: PoolId) -> Option<Reason> {
        let own = self.pools[usize::from(id)]
            .stays_wide
            .filter(|reason| reason.is_lasting());
        (self.config.mode == Mode::Pool)
            .then_some(Reason::PoolMode)
            .or(own)
            .or(self.gave_up)
            .or(self.lacks_plan(id).then_some(Reason::NotPlanned))
    }

    pub fn why_wide(&self, id: PoolId) -> Reason {
        self.obstacle(id)
            .or(self.pools[usize::from(id)].stays_wide)
            .unwrap_or(Reason::BelowThreshold)
    }

    pub(super) fn is_ripe(&self, id: PoolId) -> bool {
        super::get(id).wide_bytes() >= self.config.threshold && !self.is_too_young(id)
            || self.starts_compressed(id)
    }

    /// A layout that is chosen from a few objects mostly widens, and a large program at a threshold
    /// near zero would do little else. So once it has had its share, small pools wait to grow.
    fn is_too_young(&self, id: PoolId) -> bool {
        self.space.widenings > EAGER_WIDENINGS
            && self.config.threshold < EAGER_THRESHOLD
            && super::get(id).wide_bytes() < YOUNG_POOL
    }

    /// Compresses a wide pool with the layout that its objects call for, if nothing forbids it.
    pub fn compress(&mut self, id: PoolId) {
        let pool = super::get(id);
        // Text is told apart before the process pays for being watched.
        if self.obstacle(id).is_none() && self.state(id).variable_size && !self.has_pointers(pool) {
            self.state(id).stays_wide = Some(Reason::VariableSize);
        }
        if self.obstacle(id).is_some() || !self.watch() || self.obstacle(id).is_some() {
            return;
        }
        if !self.hold_ballast(pool.wide_bytes() / LIVE_SHARE) {
            return self.retreat(Reason::OutOfSpace);
        }
        let frozen = self.freeze(pool);
        let planned = self.suitable_fields(pool, &frozen);
        let fields = planned.unwrap_or_else(|| {
            let censuses = self.count(pool, &frozen);
            let words = (0..).step_by(8).zip(&censuses);
            words
                .flat_map(|(offset, census)| self.choose(id, offset, census, None))
                .collect()
        });
        let layout = self.layout(id, &fields);
        let packed = if layout.is_worthwhile() {
            self.pack(frozen, layout)
                .map_err(|frozen| (frozen, Reason::OutOfSpace))
        } else {
            Err((frozen, Reason::LittleSaved))
        };
        self.state(id).stays_wide = packed.as_ref().err().map(|(_, reason)| *reason);
        match packed {
            Ok(()) => {
                self.state(id).compressions += 1;
                self.log(id, Switch::Compress, None);
                if self.config.planned_layouts {
                    self.patch_planned(id);
                }
            }
            Err((frozen, _)) => self.thaw(frozen),
        }
    }

    /// Judges by a sample. An empty pool gets the benefit of the doubt.
    fn has_pointers(&self, pool: Handle) -> bool {
        let words = pool.wide_bytes() / 8;
        // SAFETY: the pool is wide, and stays so while we hold the lock.
        let word = |position: u64| unsafe {
            (pool.base() as *const u64)
                .add(position as usize)
                .read_volatile()
        };
        let sample = (0..words).step_by((words as usize / 4096) | 1);
        let pointers = sample
            .clone()
            .filter(|&position| super::containing(word(position)).is_some())
            .count();
        pointers * 256 >= sample.count()
    }

    /// A census of each word. A group at a time, so that it is read from memory once.
    pub(super) fn count(&self, pool: Handle, frozen: &Frozen) -> Vec<Census> {
        let (mut censuses, heap) = (vec![Census::default(); pool.stride() / 8], self.heap());
        for (number, &live) in (0..).zip(&frozen.live) {
            let (first, stride) = (pool.address(number * GROUP), pool.stride() as u64);
            for (word, census) in (first..).step_by(8).zip(&mut censuses) {
                let (mut values, mut count) = ([0; GROUP as usize], 0);
                for object in (0..GROUP).filter(|object| live >> object & 1 != 0) {
                    // SAFETY: the wide view is frozen, and readable.
                    values[count] = unsafe { *((word + object * stride) as *const u64) };
                    count += 1;
                }
                census.add_all(&values[..count], &heap);
            }
        }
        censuses
    }

    /// The fields for a word, with the windows that they need in place. `indexed` is the pool that
    /// the word has held indices into.
    fn choose(
        &mut self,
        id: PoolId,
        offset: usize,
        census: &Census,
        indexed: Option<PoolId>,
    ) -> Vec<Field> {
        loop {
            let fields = census.choose(offset, self.word(id, offset).hints, &self.heap());
            let mut values = census.window_examples().to_vec();
            let reach = match fields[0].encoding {
                Encoding::Index { outliers: true, .. } => 1 << OUTLIER_BIT,
                Encoding::Window => {
                    let whole = indexed.map(super::get).map_or(0..0, |pool| {
                        pool.base() >> WINDOW_BITS..(pool.address(pool.limit()) >> WINDOW_BITS) + 1
                    });
                    values.extend(whole.map(|window| window << WINDOW_BITS));
                    u64::MAX
                }
                _ => return fields,
            };
            let windows = &mut self.space.windows;
            values.retain(|&value| codec::encode_window(value).is_none_or(|code| code >= reach));
            if values.len() as u64 <= windows.remaining()
                && values
                    .iter()
                    .all(|&value| windows.cover(value).is_some_and(|code| code < reach))
            {
                return fields;
            }
            let hints = &mut self.word(id, offset).hints;
            if fields[0].encoding == Encoding::Window {
                hints.no_window = true
            } else {
                hints.no_index = true
            }
        }
    }

    fn layout(&mut self, id: PoolId, fields: &[Field]) -> Layout {
        Layout::new(super::get(id).stride(), fields, super::packing())
            .expect("a census gives valid fields")
            .with_pairs(&self.state(id).pairs)
    }

    /// Gives a compressed pool a new generation with these `fields`, or expands it. `widened` is
    /// the word that had to change.
    pub fn change_layout(&mut self, id: PoolId, fields: &[Field], widened: Option<usize>) {
        let layout = self.layout(id, fields);
        if !layout.is_worthwhile() {
            return self.expand(id, Reason::LittleSaved);
        }
        if widened.is_some() {
            self.state(id).widenings += 1;
            self.log(id, Switch::Widen, widened);
        }
        let frozen = self.freeze(super::get(id));
        if self.pack(frozen, layout).is_err() {
            self.expand(id, Reason::OutOfSpace);
        }
    }

    /// Makes room for `value` in the `len` bytes at `offset`, which lie in one word.
    pub fn admit(&mut self, id: PoolId, offset: usize, len: usize, value: u64) {
        let Some(generation) = super::get(id).generation() else {
            return;
        };
        let heap = self.heap();
        if let [field] = generation.layout.overlapping(offset, len)
            && len == usize::from(field.size)
        {
            if codec::encode(field, value).is_some() {
                return;
            }
            let takes_windows = match field.encoding {
                Encoding::Index { outliers, .. } => {
                    outliers && !heap.pool_at(value).is_some_and(|pool| heap.is_large(pool))
                }
                encoding => encoding == Encoding::Window,
            };
            if takes_windows {
                let strays = &mut self.word(id, offset).strays;
                *strays += u8::from(!heap.is_mapped(value));
                if *strays <= MAX_STRAYS
                    && self.space.windows.cover(value).is_some()
                    && codec::encode(field, value).is_some()
                {
                    return;
                }
                let word = self.word(id, offset);
                word.hints.no_index = true;
                word.hints.no_window |= word.strays > MAX_STRAYS;
            }
        }
        self.widen(id, offset, |census| {
            census.add_part(offset % 8, len, value, &heap)
        });
    }

    /// Changes the layout so that an instruction can have what it needs of `len` bytes at `offset`.
    pub fn meet(&mut self, id: PoolId, offset: usize, len: usize, demand: Demand) {
        if (demand, len) == (Demand::Raw, 16) && offset.is_multiple_of(16) {
            return self.pair(id, offset);
        }
        if offset % 8 + len > 8 || demand == Demand::Raw && !offset.is_multiple_of(len) {
            return self.expand(id, Reason::Instruction);
        }
        self.word(id, offset).hints.demand(demand, offset % 8, len);
        self.widen(id, offset, |_| {});
    }

    /// Lets one instruction move the two words at `offset` atomically.
    fn pair(&mut self, id: PoolId, offset: usize) {
        let Some(generation) = super::get(id).generation() else {
            return;
        };
        let mut fields = generation.layout.fields().to_vec();
        fields.retain(|field| field.start() & !15 != offset);
        for word in [offset, offset + 8] {
            self.word(id, word).hints.demand(Demand::Raw, 0, 8);
            fields.push(Field::new(word, 8, Encoding::Raw));
        }
        self.state(id).pairs.push(offset);
        if self.layout(id, &fields) == generation.layout {
            return self.expand(id, Reason::Instruction);
        }
        self.change_layout(id, &fields, Some(offset));
    }

    fn widen(&mut self, id: PoolId, offset: usize, add: impl FnOnce(&mut Census)) {
        let Some(generation) = super::get(id).generation() else {
            return;
        };
        self.space.widenings += 1;
        if self.stress.is_none() && self.is_too_young(id) && !self.is_ripe(id) {
            return self.expand(id, Reason::BelowThreshold);
        }
        let offset = offset - offset % 8;
        let word = self.word(id, offset);
        word.hints.count_widening();
        word.widenings = word.widenings.saturating_add(1);
        if word.widenings > MAX_WIDENINGS {
            return self.expand(id, Reason::Instruction);
        }
        let old = generation.layout.overlapping(offset, 8);
        let mut census = Census::of_fields(old, &self.heap());
        add(&mut census);
        let indexed = if let Encoding::Index { target, .. } = old[0].encoding {
            Some(target)
        } else {
            None
        };
        let mut fields = self.choose(id, offset, &census, indexed);
        fields.extend(
            generation
                .layout
                .fields()
                .iter()
                .filter(|field| field.start() / 8 != offset / 8),
        );
        self.change_layout(id, &fields, Some(offset));
    }

    /// Expands a pool whose accesses cost more time than its memory is worth.
    pub fn govern(&mut self, id: PoolId) {
        let pool = super::get(id);
        let Some(generation) = pool.generation() else {
            return;
        };
        let cost = |id: PoolId| {
            super::get(id).slow_accesses() as f64 * SLOW_ACCESS_COST
                + self.pools[usize::from(id)].slow_faults as f64 * FAULT_COST
        };
        let total: f64 = (0..self.pools.len() as PoolId).map(cost).sum();
        let saved = pool.wide_bytes() as f64
            * (1.0 - generation.layout.record_bytes() as f64 / pool.stride() as f64);
        if total > FREE_SECONDS + AFFORDABLE_SHARE * self.clock.seconds()
            && cost(id) > saved * SECONDS_PER_BYTE
        {
            self.expand(id, Reason::SlowAccesses);
        }
    }
}
