//! Chooses one word's fields from the values that it must hold.
//!
//! A first layout counts the pool's objects. Widening counts the extremes of the old encodings
//! and the misfit instead, so it needs no pass over the pool and can never get narrower.

use rustc_hash::FxHashSet;

use super::{Encoding, Field, WINDOW_BITS, low_bytes, sign_extend};

/// Windows that a field may spend on values that are not addresses.
const STRAY_WINDOWS: usize = 16;
/// More distinct windows than this in one census are numbers, not pointers.
const MAX_WINDOWS: usize = 2048;
const RECENT_WINDOWS: usize = 16;
/// An index field may have one outlier in this many values; with more, a window is faster.
const OUTLIER_SHARE: u64 = 16;
/// The same for a cell. Its site's first blocks are in no pool, and their share falls as the pool grows.
const OUTLIER_SHARE_IN_CELLS: u64 = 4;
/// After this many widenings a word stops betting on constants and small fields.
const WARY_AFTER: u8 = 3;
const RAW_AFTER: u8 = 8;
/// The values that a word may start a palette with, which leaves room for four times as many.
const PALETTE_VALUES: usize = 32;
/// The same if any is in a large pool, since those come to be more as the pools grow.
const PALETTE_VALUES_IN_POOLS: usize = 2;
/// Values that have come up this often, on average, are likely to be all that there are.
const PALETTE_REPEATS: u64 = 16;

/// What a census asks about the process that it runs in.
pub trait Heap {
    /// The pool whose object starts at `address`, if any.
    fn pool_at(&self, address: u64) -> Option<u16>;
    /// The bytes that an index into `pool` needs today.
    fn index_bytes(&self, pool: u16) -> u8;
    /// Whether `pool` is large enough for pointers into it to be common.
    fn is_large(&self, pool: u16) -> bool;
    fn is_mapped(&self, address: u64) -> bool;
}

/// What an instruction needs of the bytes that it accesses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Demand {
    /// It writes part of a word, which a coded field cannot take.
    Split,
    /// It must be a single access, so its bytes may not be in several fields.
    Join,
    /// It is locked, so it must run on the record itself.
    Raw,
}

/// What a word has learned from the program, kept across its layouts. Bit `n` of a mask is byte
/// `n`, or the boundary before it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hints {
    splits: u8,
    joins: u8,
    raw: u8,
    widenings: u8,
    /// Outliers have turned out to be common.
    pub no_index: bool,
    /// The process has run out of windows for it.
    pub no_window: bool,
    /// Its object has so many small constants that they are likely to be an array's elements.
    #[doc(hidden)]
    pub no_constant: bool,
    /// It is a word of a block's cell. Pages that were never touched hold zeros, so it has no other constant.
    #[doc(hidden)]
    pub in_cell: bool,
    /// Its integers may have 3 bytes.
    #[doc(hidden)]
    pub triples: bool,
    /// The palette that it may use.
    #[doc(hidden)]
    pub palette: Option<u8>,
}

fn inner_boundaries(at: usize, size: usize) -> u8 {
    byte_mask(at, size) & !(1 << at)
}

fn byte_mask(at: usize, size: usize) -> u8 {
    (((1u16 << size) - 1) << at) as u8
}

impl Hints {
    /// Records a demand on `size` bytes from byte `at` of the word.
    pub fn demand(&mut self, demand: Demand, at: usize, size: usize) {
        match demand {
            Demand::Split => self.splits |= ((1u16 << at) | (1 << (at + size))) as u8 & !1,
            Demand::Join => self.joins |= inner_boundaries(at, size),
            Demand::Raw => {
                self.joins |= inner_boundaries(at, size);
                self.raw |= byte_mask(at, size);
            }
        }
    }

    pub fn count_widening(&mut self) {
        self.widenings = self.widenings.saturating_add(1);
    }

    pub fn is_atomic(&self) -> bool {
        self.raw != 0
    }
}

/// A summary of the values of one word.
#[derive(Clone, Debug)]
pub struct Census {
    ever_set: u64,
    always_set: u64,
    /// The bits that differ from the sign, in the whole word and in each half.
    magnitude: u64,
    half_magnitudes: [u64; 2],
    /// Values that start an object, by pool.
    targets: Vec<(u16, u64)>,
    /// Other values but null.
    others: u64,
    /// One value from each window, or `None` once the word is known to be no pointer.
    windows: Option<(FxHashSet<u64>, Vec<u64>)>,
    /// Saves most lookups in that set.
    recent_windows: [u64; RECENT_WINDOWS],
    /// The values but null, until they are too many for a palette.
    values: Vec<u64>,
    /// The word has been one value but null in every object, which speaks for it as counts would.
    was_constant: bool,
    /// The word is an index field already, so the counts above say nothing of frequencies.
    was_index: Option<(u16, bool)>,
}

impl Default for Census {
    fn default() -> Self {
        Self {
            ever_set: 0,
            always_set: !0,
            magnitude: 0,
            half_magnitudes: [0; 2],
            targets: Vec::new(),
            others: 0,
            windows: Some(Default::default()),
            recent_windows: [0; RECENT_WINDOWS],
            values: Vec::new(),
            was_constant: false,
            was_index: None,
        }
    }
}

#[inline]
fn magnitude(value: u64, size: usize) -> u64 {
    let signed = sign_extend(value, size);
    (signed ^ (signed >> 63)) as u64
}

impl Census {
    /// A census of everything that one word's `fields` can hold.
    pub fn of_fields(fields: &[Field], heap: &impl Heap) -> Self {
        let mut census = Self::default();
        if fields.iter().all(|field| field.bytes() == 0) {
            let shifted = |field: &Field| field.constant() << (field.start() % 8 * 8);
            census.add(fields.iter().map(shifted).sum(), heap);
            census.was_constant = !census.values.is_empty();
            return census;
        }
        for field in fields {
            let (size, most) = (usize::from(field.size), low_bytes(field.bytes()));
            let extremes = match field.encoding {
                Encoding::Constant { value } => [value, value],
                Encoding::Narrow { signed: true, .. } => {
                    [most >> 1, !(most >> 1) & low_bytes(size)]
                }
                Encoding::Narrow { .. } | Encoding::Raw => [0, most],
                Encoding::Index { .. } | Encoding::Window | Encoding::Hop { .. } => [0, !0],
                // Its values are for the caller to add.
                Encoding::Palette { .. } => [0, 0],
            };
            for value in extremes {
                census.add_part(field.start() % 8, size, value, heap);
            }
            if !field.is_coded() && field.bytes() > 0 {
                // Read as signed, a half of all ones is small. These are the largest halves.
                let halves = most & 0x7fff_ffff_7fff_ffff;
                census.add_part(field.start() % 8, size, halves, heap);
            }
            match field.encoding {
                Encoding::Index {
                    target, outliers, ..
                } => {
                    census = Self::default();
                    census.was_index = Some((target, outliers));
                    census.saturate();
                }
                Encoding::Window | Encoding::Hop { .. } => {
                    census.saturate();
                    census.windows = None;
                }
                // Two extremes stand for every window between them only when those are few.
                _ if field.bytes() > 2 => census.windows = None,
                _ => {}
            }
        }
        census
    }

    fn saturate(&mut self) {
        (self.ever_set, self.always_set) = (!0, 0);
        (self.magnitude, self.half_magnitudes) = (!0, [!0; 2]);
    }

    pub fn add(&mut self, value: u64, heap: &impl Heap) {
        self.add_all(&[value], heap);
    }

    /// In separate loops, so that the one that every word needs has no branch.
    #[inline]
    pub fn add_all(&mut self, values: &[u64], heap: &impl Heap) {
        let (mut set, mut always_set, mut changes) = (0, !0, [0; 3]);
        for &value in values {
            set |= value;
            always_set &= value;
            changes[0] |= magnitude(value, 8);
            changes[1] |= magnitude(value, 4);
            changes[2] |= magnitude(value >> 32, 4);
        }
        self.ever_set |= set;
        self.always_set &= always_set;
        self.magnitude |= changes[0];
        self.half_magnitudes[0] |= changes[1];
        self.half_magnitudes[1] |= changes[2];
        if self.windows.is_none() {
            return;
        }
        // A vtable pointer, say, or a group that is not in use.
        if set == always_set
            && let Some((&value, rest)) = values.split_first()
            && heap.pool_at(value).is_none()
        {
            if value != 0 {
                self.others += rest.len() as u64;
                self.add_pointer(value, heap);
            }
            return;
        }
        // No object is in the first window.
        if set >> WINDOW_BITS == 0 {
            values.iter().for_each(|&value| self.note(value));
            self.others += values.iter().filter(|&&value| value != 0).count() as u64;
            return self.notice_numbers();
        }
        for chunk in values.chunks(64) {
            let (mut pointers, mut count) = ([0; 64], 0);
            for &value in chunk {
                pointers[count] = value;
                count += usize::from(value != 0);
            }
            (pointers[..count].iter()).for_each(|&value| self.add_pointer(value, heap));
        }
    }

    #[inline]
    fn note(&mut self, value: u64) {
        if self.values.len() <= PALETTE_VALUES && value != 0 && !self.values.contains(&value) {
            self.values.push(value);
        }
    }

    #[inline]
    fn add_pointer(&mut self, value: u64, heap: &impl Heap) {
        self.note(value);
        let Some((seen, examples)) = &mut self.windows else {
            return;
        };
        match heap.pool_at(value) {
            None => self.others += 1,
            Some(pool) => match self.targets.iter_mut().find(|target| target.0 == pool) {
                Some(target) => target.1 += 1,
                None => self.targets.push((pool, 1)),
            },
        }
        let window = value >> WINDOW_BITS;
        let recent = &mut self.recent_windows[window as usize % RECENT_WINDOWS];
        if std::mem::replace(recent, window) != window && window != 0 && seen.insert(window) {
            examples.push(value);
        }
        self.notice_numbers();
    }

    #[inline]
    fn notice_numbers(&mut self) {
        let is_scattered = (self.windows.as_ref()).is_some_and(|it| it.0.len() > MAX_WINDOWS);
        if is_scattered && self.others > MAX_WINDOWS as u64 {
            self.windows = None;
        }
    }

    /// Adds a value for `size` bytes from byte `at`, whatever the other bytes hold.
    pub fn add_part(&mut self, at: usize, size: usize, value: u64, heap: &impl Heap) {
        if size == 8 {
            return self.add(value, heap);
        }
        let mask = low_bytes(size) << (8 * at);
        let placed = (value << (8 * at)) & mask;
        self.ever_set |= placed;
        self.always_set &= placed | !mask;
        (self.magnitude, self.windows) = (!0, None);
        for half in at / 4..=(at + size - 1) / 4 {
            self.half_magnitudes[half] |= if (at, size) == (4 * half, 4) {
                magnitude(value, 4)
            } else {
                !0
            };
        }
    }

    /// One value from each window that the counted values are in.
    pub fn window_examples(&self) -> &[u64] {
        self.windows.as_ref().map_or(&[], |(_, examples)| examples)
    }

    /// The counted values but null, if they get a palette.
    #[doc(hidden)]
    pub fn palette_values(&self) -> &[u64] {
        &self.values
    }

    /// The smallest fields that hold every counted value, for the word at `offset`.
    pub fn choose(&self, offset: usize, hints: Hints, heap: &impl Heap) -> Vec<Field> {
        let raw = Field::new(0, 8, Encoding::Raw);
        let mut fields = if hints.widenings >= RAW_AFTER {
            vec![raw]
        } else {
            self.integers(0, 8, hints)
        };
        let may_code = hints.splits == 0 && hints.raw == 0 && hints.widenings < RAW_AFTER;
        if may_code && cost(&fields) > 0 {
            // Below 4 bytes an integer reading wins, unless the word holds addresses that merely
            // lie close together so far.
            let small = fields.len() == 1 && cost(&fields) <= 4;
            if let Some(pointer) = self.pointer(hints, small, heap) {
                fields = vec![Field::new(0, 8, pointer)];
            }
        }
        for field in &mut fields {
            field.offset += offset as u16;
        }
        fields
    }

    fn pointer(&self, hints: Hints, small: bool, heap: &impl Heap) -> Option<Encoding> {
        self.windows.as_ref()?;
        let examples = self.window_examples();
        let unmapped = examples.iter().filter(|&&value| !heap.is_mapped(value));
        let strays = unmapped.take(STRAY_WINDOWS + 1).count();
        let addresses = examples.len() > strays || self.was_index.is_some();
        if !addresses || strays > if small { 0 } else { STRAY_WINDOWS } {
            return None;
        }
        let total = self.others + self.targets.iter().map(|target| target.1).sum::<u64>();
        let has_few_values = match self.targets.iter().any(|target| heap.is_large(target.0)) {
            true => self.values.len() <= PALETTE_VALUES_IN_POOLS,
            false => self.values.len() <= PALETTE_VALUES,
        };
        let is_settled = self.was_constant || total >= PALETTE_REPEATS * self.values.len() as u64;
        let palette = (hints.palette)
            .filter(|_| has_few_values && is_settled && self.was_index.is_none())
            .map(|palette| Encoding::Palette { palette });
        let share = match hints.in_cell {
            true => OUTLIER_SHARE_IN_CELLS,
            false => OUTLIER_SHARE,
        };
        let main = match self.was_index {
            Some((target, had_outliers)) => {
                let mut foreign = self.targets.iter().filter(|other| other.0 != target);
                let outliers = had_outliers || self.others > 0 || foreign.clone().next().is_some();
                (!foreign.any(|other| heap.is_large(other.0))).then_some((target, outliers))
            }
            None => (self.targets.iter().max_by_key(|target| target.1))
                .filter(|(_, count)| (total - count) * share <= total)
                .map(|&(target, count)| (target, count < total)),
        };
        let (target, bytes, outliers) = match main.filter(|_| !hints.no_index) {
            Some((target, false)) if heap.index_bytes(target) == 1 => (target, 1, false),
            _ if palette.is_some() => return palette,
            Some((target, false)) => (target, heap.index_bytes(target), false),
            _ if hints.no_window => return None,
            Some((target, true)) => (target, 4, true),
            None => return Some(Encoding::Window),
        };
        Some(Encoding::Index {
            target,
            bytes,
            outliers,
        })
    }

    fn integers(&self, at: usize, size: usize, hints: Hints) -> Vec<Field> {
        let whole = vec![Field::new(at, size, self.integer(at, size, hints))];
        let (half, smallest) = (size / 2, if hints.widenings >= WARY_AFTER { 4 } else { 1 });
        if half < smallest || cost(&whole) == 0 || hints.joins & (1 << (at + half)) != 0 {
            return whole;
        }
        let halves = [at, at + half]
            .map(|at| self.integers(at, half, hints))
            .concat();
        // Saving one byte of four would cut up every counter that is passing through three.
        let gain = if size == 2 || cost(&whole) < size {
            1
        } else {
            2
        };
        if cost(&halves) + gain <= cost(&whole) {
            halves
        } else {
            whole
        }
    }

    fn integer(&self, at: usize, size: usize, hints: Hints) -> Encoding {
        if hints.raw & byte_mask(at, size) != 0 {
            return Encoding::Raw;
        }
        let part = |bits: u64| (bits >> (8 * at)) & low_bytes(size);
        let value = part(self.ever_set);
        let may_bet = hints.widenings < WARY_AFTER && !hints.no_constant && !hints.in_cell;
        if value == 0 || value == part(self.always_set) && may_bet {
            return Encoding::Constant { value };
        }
        let magnitude = match size {
            _ if hints.splits & inner_boundaries(at, size) != 0 => !0,
            8 => self.magnitude,
            4 => self.half_magnitudes[at / 4],
            _ => !0,
        };
        for bytes in [1, 2, 3, 4] {
            let most = low_bytes(bytes.into());
            let signed = value > most;
            if bytes == 3 && (signed || !hints.triples || hints.widenings >= WARY_AFTER) {
                continue;
            }
            if usize::from(bytes) < size && (!signed || magnitude <= most >> 1) {
                return Encoding::Narrow { bytes, signed };
            }
        }
        Encoding::Raw
    }
}

fn cost(fields: &[Field]) -> usize {
    fields.iter().map(Field::bytes).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Pool `n` is the 16-byte objects from `n << 40`; pool 9 is large.
    struct Model;

    impl Heap for Model {
        fn pool_at(&self, address: u64) -> Option<u16> {
            (self.is_mapped(address) && address.is_multiple_of(16))
                .then_some((address >> 40) as u16)
        }
        fn index_bytes(&self, _: u16) -> u8 {
            4
        }
        fn is_large(&self, pool: u16) -> bool {
            pool == 9
        }
        fn is_mapped(&self, address: u64) -> bool {
            (1..10).contains(&(address >> 40)) && address & 0xff_0000_0000 == 0
        }
    }

    fn choose(values: impl IntoIterator<Item = u64>) -> Vec<Field> {
        let mut census = Census::default();
        values
            .into_iter()
            .for_each(|value| census.add(value, &Model));
        census.choose(0, Hints::default(), &Model)
    }

    fn widen(fields: &[Field], misfit: u64) -> Vec<Field> {
        let mut census = Census::of_fields(fields, &Model);
        census.add(misfit, &Model);
        census.choose(0, Hints::default(), &Model)
    }

    fn whole(encoding: Encoding) -> Vec<Field> {
        vec![Field::new(0, 8, encoding)]
    }

    #[test]
    fn a_pointer_field_widens_through_outliers_to_a_window() {
        let index = choose((0..100).map(|n| (1 << 40) + 16 * n).chain([0]));
        assert_eq!(
            index,
            whole(Encoding::Index {
                target: 1,
                bytes: 4,
                outliers: false
            })
        );
        let outliers = widen(&index, !0);
        assert_eq!(
            outliers,
            whole(Encoding::Index {
                target: 1,
                bytes: 4,
                outliers: true
            })
        );
        assert_eq!(widen(&outliers, 9 << 40), whole(Encoding::Window));
        assert_eq!(
            widen(&whole(Encoding::Window), 1 << 63),
            whole(Encoding::Raw)
        );
    }

    #[test]
    fn integers_take_the_bytes_that_they_need() {
        assert_eq!(choose([7, 7]), whole(Encoding::Constant { value: 7 }));
        assert_eq!(
            choose(0..300),
            whole(Encoding::Narrow {
                bytes: 2,
                signed: false
            })
        );
        assert_eq!(cost(&choose((0..200).map(|n| n << 32 | (200 - n)))), 2);
        let negative = widen(&choose(0..200), !0);
        assert_eq!(
            negative,
            whole(Encoding::Narrow {
                bytes: 2,
                signed: true
            })
        );
        assert_eq!(
            choose((1..5000u64).map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15))),
            whole(Encoding::Raw)
        );
    }

    #[test]
    fn widening_keeps_every_earlier_integer() {
        let holds = |field: &Field, word: u64| {
            let mask = low_bytes(field.size.into());
            let value = (word >> (8 * field.start())) & mask;
            match field.encoding {
                Encoding::Narrow { signed: true, .. } => {
                    sign_extend(value, field.bytes()) as u64 & mask == value
                }
                _ => value & !low_bytes(field.bytes()) == field.constant(),
            }
        };
        let numbers = (0..64).step_by(3).flat_map(|bit| [3 << bit, !(3 << bit)]);
        let numbers: Vec<u64> = numbers.filter(|&n| !Model.is_mapped(n)).collect();
        for &first in &numbers {
            for &second in &numbers {
                let fields = widen(&choose([0, first]), second);
                let kept = |word| fields.iter().all(|field| holds(field, word));
                assert!(
                    kept(first) && kept(second),
                    "{first:x} {second:x} {fields:?}"
                );
            }
        }
    }

    #[test]
    fn pointers_get_a_palette_if_few_come_up_often() {
        let hints = Hints {
            palette: Some(5),
            ..Hints::default()
        };
        let has_palette = |pool: u64, values: u64, count: u64| {
            let mut census = Census::default();
            (0..count).for_each(|n| census.add((pool << 40) + 16 * (n % values), &Model));
            census.choose(0, hints, &Model) == whole(Encoding::Palette { palette: 5 })
        };
        assert!(has_palette(1, 32, 1000) && has_palette(9, 2, 1000));
        assert!(!has_palette(1, 33, 1000) && !has_palette(1, 20, 40) && !has_palette(9, 3, 1000));
    }

    #[test]
    fn demands_are_met() {
        let mut census = Census::default();
        (0..200).for_each(|n| census.add(n << 32 | n, &Model));
        let mut hints = Hints::default();
        hints.demand(Demand::Raw, 4, 4);
        assert_eq!(
            census.choose(8, hints, &Model)[1],
            Field::new(12, 4, Encoding::Raw)
        );
        hints.demand(Demand::Join, 0, 8);
        assert_eq!(census.choose(0, hints, &Model), whole(Encoding::Raw));
    }
}
