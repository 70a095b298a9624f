//! Chooses a pool's fields: from its objects at first, and a word at a time when a store does not fit.

use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::{
    Census, Demand, Encoding, Field, Heap, Layout, Packing, WINDOW_BITS, low_bytes,
};
use emitter::PoolId;
use emitter::descriptors::{GROUP, OUTLIER_BIT, PALETTES};

use super::growth::Word;
use super::{Handle, Sample, Store, codec};
use crate::os::sys;
use crate::policy::{Policy, hops};

/// What a compressed pool needs before an instruction can go on.
pub enum Change {
    Nothing,
    Widen(Widening),
    /// These fields, in which the two words at this offset are a pair.
    Pair(Vec<Field>, usize),
    /// No layout will do.
    Expand,
}

impl Change {
    /// For the word at `offset`, with no value to hold.
    pub fn widen(offset: usize) -> Self {
        let (offset, stored) = (offset & !7, None);
        Self::Widen(Widening { offset, stored })
    }
}

/// The word at `offset`, and a part of it with a value that it must hold: (offset, length, value).
pub struct Widening {
    pub offset: usize,
    stored: Option<(usize, usize, u64)>,
}

struct LiveHeap {
    index_bytes: u8,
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
            ..=0x1_0000 => self.index_bytes,
            0x1_0001..=0x100_0000 => self.index_bytes.max(3),
            _ => 4,
        }
    }

    fn is_large(&self, pool: u16) -> bool {
        Policy::is_large(super::get(pool).wide_bytes())
    }

    fn is_mapped(&self, address: u64) -> bool {
        super::containing(address).map_or_else(
            || sys::is_mapped(address),
            |pool| (pool.base()..=pool.address(pool.limit()).0).contains(&address),
        )
    }
}

impl Handle {
    /// Judges a wide pool by a sample. An empty one gets the benefit of the doubt.
    ///
    /// # Safety
    /// As for [`super::Wide::word`].
    pub unsafe fn is_text(self) -> bool {
        let words = self.wide_bytes() as usize / 8;
        let sample = (0..words).step_by((words / 4096) | 1);
        // SAFETY: the caller's.
        let values = sample
            .clone()
            .map(|position| unsafe { self.address(0).word(8 * position) });
        Policy::is_text(values.filter_map(super::containing).count(), sample.count())
    }
}

impl Store {
    fn heap(&self) -> LiveHeap {
        LiveHeap {
            index_bytes: self.index_bytes,
            mature: self.mature,
        }
    }

    fn word(&mut self, pool: Handle, offset: usize) -> &mut Word {
        let mut unknown = Word::default();
        unknown.hints.in_cell = pool.has_blocks();
        unknown.hints.palette = Some((usize::from(pool.id) % PALETTES) as u8);
        let words = &mut self.state(pool).words;
        words.resize(pool.stride() / 8, unknown);
        &mut words[offset / 8]
    }

    pub fn layout(&mut self, pool: Handle, fields: &[Field]) -> Layout {
        let fields = match super::packing() {
            Packing::Tight => fields.to_vec(),
            Packing::Aligned => self.without_hops(pool, fields),
        };
        Layout::new(pool.stride(), &fields, super::packing())
            .expect("a census gives valid fields")
            .with_pairs(&self.state(pool).pairs)
    }

    /// Makes hops of the pointers that suit one, if that saves enough. A pool has one try. Cells have none, since their
    /// records are copied as they are.
    fn with_hops(&mut self, sample: &Sample, fields: Vec<Field>) -> Vec<Field> {
        let pool = sample.pool;
        if !self.has_triples() || pool.has_blocks() || !self.state(pool).before_hops.is_empty() {
            return fields;
        }
        let mut hopping = fields.clone();
        for field in hopping
            .iter_mut()
            .filter(|it| it.is_pointer() && it.bytes() >= 3)
        {
            *field = sample.hop_at(field.start()).unwrap_or(*field);
        }
        let [with, without] = [&hopping, &fields].map(|it| self.layout(pool, it).record_bytes());
        if !hops::are_worthwhile(with, without) {
            return fields;
        }
        self.state(pool).before_hops = fields;
        hopping
    }

    /// The same fields, with the encodings that any hops stand in for. A conversion finds the exceptions that do not
    /// fit those.
    pub fn without_hops(&self, pool: Handle, fields: &[Field]) -> Vec<Field> {
        let before = &self.pools[usize::from(pool.id)].before_hops;
        let instead = |field: &Field| {
            before
                .iter()
                .find(|it| field.is_hop() && it.offset == field.offset)
        };
        (fields.iter().map(|it| *instead(it).unwrap_or(it))).collect()
    }

    fn has_triples(&self) -> bool {
        self.index_bytes < 4 && super::packing() == Packing::Tight
    }

    /// A census of each word of a wide pool. A group at a time, so that it is read from memory once.
    fn take_census(
        &self,
        Sample { pool, groups }: &Sample,
    ) -> impl Iterator<Item = (usize, Census)> + use<> {
        let (mut censuses, heap) = (vec![Census::default(); pool.stride() / 8], self.heap());
        for &(number, live) in groups {
            let (first, stride) = (pool.address(number * GROUP).0, pool.stride() as u64);
            for (word, census) in (first..).step_by(8).zip(&mut censuses) {
                let (mut values, mut count) = ([0; GROUP as usize], 0);
                for (object, address) in (0..GROUP).zip((word..).step_by(stride as usize)) {
                    // SAFETY: the pool is wide, and so is the page before its first object.
                    values[count % GROUP as usize] =
                        unsafe { (address as *const u64).read_volatile() };
                    count += (live >> object & 1) as usize;
                }
                census.add_all(&values[..count], &heap);
            }
        }
        (0..).step_by(8).zip(censuses)
    }

    /// The fields that a wide pool's objects call for.
    pub fn fields_for(&mut self, sample: &Sample) -> Vec<Field> {
        (sample.pool.pool.has_near_links).store(Policy::are_near(sample.link_lengths()), Relaxed);
        let censuses: Vec<_> = self.take_census(sample).collect();
        let choose = |store: &mut Self| -> Vec<Field> {
            (censuses.iter())
                .flat_map(|(offset, census)| store.choose(sample.pool, *offset, census, None))
                .collect()
        };
        let mut fields = choose(self);
        let is_number = |field: &&Field| field.constant() != 0 && !sys::is_mapped(field.constant());
        let numbers: Vec<&Field> = fields.iter().filter(is_number).collect();
        if !Policy::affords_constants(numbers.len()) {
            (numbers.iter())
                .for_each(|it| self.word(sample.pool, it.start()).hints.no_constant = true);
            fields = choose(self);
        }
        self.with_hops(sample, fields)
    }

    /// The same for each word, as a plan would have them, and without taking any windows.
    pub fn estimate_fields(&mut self, sample: &Sample) -> Vec<Vec<Field>> {
        let heap = self.heap();
        (self.take_census(sample))
            .map(|(offset, census)| {
                let mut hints = self.word(sample.pool, offset).hints;
                hints.palette = None;
                census.choose(offset, hints, &heap)
            })
            .collect()
    }

    /// Whether `field` can hold every object's value in a wide pool, with new windows where it takes them.
    pub fn holds_all(&mut self, sample: &Sample, field: &Field) -> bool {
        let takes_windows = matches!(
            field.encoding,
            Encoding::Window | Encoding::Index { outliers: true, .. }
        );
        sample.indices().all(|index| {
            // SAFETY: the pool is wide.
            let word = unsafe { sample.pool.address(index).word(field.start() / 8 * 8) };
            let value = (word >> (field.start() % 8 * 8)) & low_bytes(field.size.into());
            codec::encode(field, index, value).is_some()
                || takes_windows
                    && (super::containing(value).is_some() || sys::is_mapped(value))
                    && self.windows.cover(value).is_some()
                    && codec::encode(field, index, value).is_some()
        })
    }

    /// The fields for a word, with the windows that they need in place. `indexed` is the pool that
    /// the word has held indices into.
    fn choose(
        &mut self,
        pool: Handle,
        offset: usize,
        census: &Census,
        indexed: Option<PoolId>,
    ) -> Vec<Field> {
        loop {
            let mut hints = self.word(pool, offset).hints;
            hints.triples = self.has_triples();
            let fields = census.choose(offset, hints, &self.heap());
            let mut values = census.window_examples().to_vec();
            let reach = match fields[0].encoding {
                Encoding::Index { outliers: true, .. } => 1 << OUTLIER_BIT,
                Encoding::Window => {
                    let whole = indexed.map(super::get).map_or(0..0, |pool| {
                        pool.base() >> WINDOW_BITS
                            ..(pool.address(pool.limit()).0 >> WINDOW_BITS) + 1
                    });
                    values.extend(whole.map(|window| window << WINDOW_BITS));
                    u64::MAX
                }
                Encoding::Palette { palette } => {
                    if (census.palette_values().iter())
                        .all(|&it| codec::add_to_palette(palette, it))
                    {
                        return fields;
                    }
                    self.word(pool, offset).hints.palette = None;
                    continue;
                }
                _ => return fields,
            };
            let windows = &mut self.windows;
            values.retain(|&value| codec::encode_window(value).is_none_or(|code| code >= reach));
            if values.len() as u64 <= windows.remaining()
                && values
                    .iter()
                    .all(|&value| windows.cover(value).is_some_and(|code| code < reach))
            {
                return fields;
            }
            let hints = &mut self.word(pool, offset).hints;
            if fields[0].encoding == Encoding::Window {
                hints.no_window = true
            } else {
                hints.no_index = true
            }
        }
    }

    /// For `value` in the `len` bytes at `offset`, which lie in one word.
    pub fn admit(
        &mut self,
        pool: Handle,
        layout: &Layout,
        offset: usize,
        len: usize,
        value: u64,
    ) -> Change {
        let heap = self.heap();
        if let [field] = layout.overlapping(offset, len)
            && len == usize::from(field.size)
            && !field.is_hop()
        {
            // Only a hop depends on its object.
            let fits = || codec::encode(field, 0, value).is_some();
            if fits() {
                return Change::Nothing;
            }
            let takes_windows = match field.encoding {
                Encoding::Palette { palette } if codec::add_to_palette(palette, value) => {
                    return Change::Nothing;
                }
                Encoding::Index { outliers, .. } => {
                    outliers && !heap.pool_at(value).is_some_and(|pool| heap.is_large(pool))
                }
                encoding => encoding == Encoding::Window,
            };
            if takes_windows {
                let word = self.word(pool, offset);
                word.strays += u8::from(!heap.is_mapped(value));
                let is_affordable = Policy::affords_strays(word.strays);
                if is_affordable && self.windows.cover(value).is_some() && fits() {
                    return Change::Nothing;
                }
                let hints = &mut self.word(pool, offset).hints;
                hints.no_index = true;
                hints.no_window |= !is_affordable;
            }
        }
        let stored = Some((offset % 8, len, value));
        Change::Widen(Widening {
            offset: offset & !7,
            stored,
        })
    }

    /// For an instruction that needs something of the `len` bytes at `offset`.
    pub fn meet(
        &mut self,
        pool: Handle,
        layout: &Layout,
        offset: usize,
        len: usize,
        demand: Demand,
    ) -> Change {
        if (demand, len) == (Demand::Raw, 16) && offset.is_multiple_of(16) {
            let mut fields = layout.fields().to_vec();
            fields.retain(|field| field.start() & !15 != offset);
            for word in [offset, offset + 8] {
                self.word(pool, word).hints.demand(Demand::Raw, 0, 8);
                fields.push(Field::new(word, 8, Encoding::Raw));
            }
            self.state(pool).pairs.push(offset);
            let is_new = self.layout(pool, &fields) != *layout;
            return if is_new {
                Change::Pair(fields, offset)
            } else {
                Change::Expand
            };
        }
        if offset % 8 + len > 8 || demand == Demand::Raw && !offset.is_multiple_of(len) {
            return Change::Expand;
        }
        self.word(pool, offset)
            .hints
            .demand(demand, offset % 8, len);
        Change::widen(offset)
    }

    /// The extremes of the old encoding stand in for the pool's contents, so this takes no census.
    fn widened_word(
        &mut self,
        pool: Handle,
        old: &[Field],
        stored: Option<(usize, usize, u64)>,
    ) -> Vec<Field> {
        let offset = old[0].start();
        self.word(pool, offset).hints.count_widening();
        let mut census = Census::of_fields(old, &self.heap());
        if let Encoding::Palette { palette } = old[0].encoding {
            census.add_all(&codec::values_in_palette(palette), &self.heap());
            self.word(pool, offset).hints.palette = None;
        }
        stored.inspect(|&(at, len, value)| census.add_part(at, len, value, &self.heap()));
        self.choose(pool, offset, &census, old[0].target())
    }

    pub fn widened_fields(
        &mut self,
        pool: Handle,
        layout: &Layout,
        Widening { offset, stored }: Widening,
    ) -> Vec<Field> {
        let mut fields = layout.fields().to_vec();
        match layout.overlapping(offset, 8) {
            // Links that are moved far mostly take the others with them, and each switch converts the pool again.
            [hop] if hop.is_hop() => fields = self.without_hops(pool, &fields),
            old => {
                fields.retain(|field| field.start() & !7 != offset);
                fields.extend(self.widened_word(pool, old, stored));
            }
        }
        // An index that has outgrown a triple has neighbours that soon would, and one that was not worth it may be now.
        for field in &mut fields {
            if let Encoding::Index {
                target,
                bytes: bytes @ 3..,
                outliers: false,
            } = &mut field.encoding
            {
                *bytes = self.heap().index_bytes(*target).max(3);
            }
        }
        fields
    }
}
