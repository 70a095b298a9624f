//! Finds the cells in a sample of some blocks, or says what they hold instead.
//!
//! Each word is reduced to its kind. With the right period, the words of a column are of much the same kind.

use std::ops::Range;

use analysis::layout::MAX_OBJECT_BYTES;
use analysis::reason::Reason;

use crate::store;

/// A period is believed only if the sample has it this many times.
const LEAST_ROWS: usize = 12;
/// This many different pointers into the blocks themselves tell where the cells are.
const TELLING_POINTERS: usize = 24;
/// A sample with fewer words that are not zero tells nothing, unless they are all pointers to objects.
const TELLING_WORDS: usize = 256;

/// Where a block's cells are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub cell_bytes: usize,
    /// What comes before a cell, of less than one.
    pub header_bytes: usize,
}

/// Some words from one block.
pub struct Excerpt {
    pub block: Range<u64>,
    pub address: u64,
    pub words: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Zero,
    Byte,
    Short,
    Integer,
    Negative,
    TwoShorts,
    /// Two halves, of which only one is short.
    Halves,
    /// Into one of the sampled blocks, into a pool, and anywhere else.
    Link,
    Pooled,
    Foreign,
    Text,
    Float,
    Noise,
}

const KINDS: usize = Kind::Noise as usize + 1;
type Column = [u32; KINDS];

impl Kind {
    fn of(value: u64, blocks: &[Range<u64>]) -> Self {
        let is_short = |half: u64| (half as i32).unsigned_abs() < 1 << 16;
        let is_single = |half: u64| (127 - 20..127 + 24).contains(&(half >> 23 & 0xff));
        let is_printable = |byte: &u8| byte.is_ascii_graphic() || b" \t\r\n\0".contains(byte);
        let bytes = value.to_le_bytes();
        match value {
            0 => Self::Zero,
            1..0x100 => Self::Byte,
            0x100..0x1_0000 => Self::Short,
            _ if blocks.iter().any(|it| it.contains(&value)) => Self::Link,
            _ if store::containing(value).is_some() => Self::Pooled,
            _ if value >> 32 == 0 => Self::Integer,
            _ if i32::try_from(value as i64).is_ok() => Self::Negative,
            _ if is_short(value) && is_short(value >> 32) => Self::TwoShorts,
            _ if bytes.iter().all(is_printable) && bytes[..7].iter().all(|&it| it != 0) => {
                Self::Text
            }
            // Where Linux puts position-independent programs, their heaps, mappings and stacks.
            _ if matches!(value >> 40, 0x55 | 0x56 | 0x70..0x80) => Self::Foreign,
            _ if (1023 - 40..1023 + 64).contains(&(value >> 52 & 0x7ff)) => Self::Float,
            _ if is_single(value) && is_single(value >> 32) => Self::Float,
            _ if is_short(value) || is_short(value >> 32) => Self::Halves,
            _ => Self::Noise,
        }
    }
}

fn count(column: &Column, kinds: &[Kind]) -> u32 {
    kinds.iter().map(|&kind| column[kind as usize]).sum()
}

const POINTERS: [Kind; 3] = [Kind::Link, Kind::Pooled, Kind::Foreign];

/// About what a column would take in a record. A few values may be stale, or a header's.
fn record_bytes(column: &Column) -> u32 {
    use Kind::*;
    let has = |kinds: &[Kind]| count(column, kinds) * 64 > column.iter().sum();
    let is_wide = has(&[Text, Float, Noise]) || has(&POINTERS) && has(&[TwoShorts, Halves]);
    match () {
        _ if is_wide => 8,
        _ if has(&[Halves]) || has(&[TwoShorts]) && has(&[Integer, Negative]) => 6,
        _ if has(&POINTERS) || has(&[TwoShorts, Integer]) => 4,
        _ if has(&[Short, Negative]) => 2,
        _ => has(&[Byte]).into(),
    }
}

/// The bits that it takes to tell the kinds in a column, with those that describe its mixture.
fn bits(column: &Column) -> f32 {
    // Close enough, and needs no libm.
    let log = |count: u32| (count as f32).to_bits() as f32 / (1 << 23) as f32 - 127.0;
    let all: u32 = column.iter().sum();
    let each = |&count: &u32| count as f32 * (log(all) - log(count)) + 4.0 + log(all) / 2.0;
    column.iter().filter(|&&count| count > 0).map(each).sum()
}

/// The kinds of each excerpt, after the position of its first word in its block.
struct Kinds(Vec<(usize, Vec<Kind>)>);

/// What taking cells of so many words would come to.
#[derive(Clone, Copy)]
struct Fit {
    period: usize,
    bits: f32,
    /// The share of a cell that its record would take.
    share: f32,
}

impl Kinds {
    fn columns(&self, period: usize) -> Vec<Column> {
        let mut columns = vec![[0; KINDS]; period];
        for (first, kinds) in &self.0 {
            let mut column = first % period;
            for &kind in kinds {
                columns[column][kind as usize] += 1;
                column = if column + 1 == period { 0 } else { column + 1 };
            }
        }
        columns
    }

    fn fit(&self, period: usize) -> Fit {
        let columns = self.columns(period);
        Fit {
            period,
            bits: columns.iter().map(bits).sum(),
            share: columns.iter().map(record_bytes).sum::<u32>() as f32 / (8 * period) as f32,
        }
    }

    /// Cells that are used by turns for two things have a longer period too, which may not last. So a part of
    /// the best period is taken where it explains most of what that does, and its records are little larger.
    fn period(&self, words: usize) -> Fit {
        let longest = (words / LEAST_ROWS).clamp(1, MAX_OBJECT_BYTES / 8);
        let fits: Vec<Fit> = (1..=longest).map(|period| self.fit(period)).collect();
        let (none, best) = (
            fits[0],
            fits.iter().min_by(|a, b| a.bits.total_cmp(&b.bits)),
        );
        let best = *best.unwrap_or(&none);
        // Such as in a hash table whose function favours every third slot.
        let is_faint = none.bits - best.bits < none.bits / 8.0;
        let is_enough = |it: &Fit| {
            // An order in which cells are used may repeat only after many, and each would need code of its own.
            let (explained, larger) = match it.period > 1 && best.period >= 8 * it.period {
                true => (0.5, 0.2),
                false => (0.75, (best.share / 3.0).min(0.1)),
            };
            best.period.is_multiple_of(it.period)
                && (none.bits - it.bits >= explained * (none.bits - best.bits) || is_faint)
                && it.share <= best.share + larger
        };
        fits.into_iter().find(is_enough).unwrap_or(best)
    }
}

/// The grid that the pointers into the sampled blocks are on, if there are enough of them.
fn grid_of_links(excerpts: &[Excerpt], blocks: &[Range<u64>]) -> Option<Grid> {
    let offset = |value: &u64| {
        let block = blocks.iter().find(|it| it.contains(value))?;
        Some((value - block.start) as usize)
    };
    let mut offsets: Vec<usize> = excerpts
        .iter()
        .flat_map(|it| &it.words)
        .filter_map(offset)
        .collect();
    offsets.sort_unstable();
    offsets.dedup();
    (offsets.len() >= TELLING_POINTERS).then_some(())?;
    // A header may point to its block's start or end.
    let inner = &offsets[1..offsets.len() - 1];
    let is_on = |cell_bytes: &usize| {
        let strays = inner
            .iter()
            .filter(|&it| it % cell_bytes != inner[0] % cell_bytes);
        strays.take(inner.len() / 16 + 1).count() <= inner.len() / 16
    };
    let cell_bytes = (2..=MAX_OBJECT_BYTES / 8)
        .rev()
        .map(|it| 8 * it)
        .find(is_on)?;
    let header_bytes = inner[0] % cell_bytes;
    (header_bytes.is_multiple_of(8)).then_some(Grid {
        cell_bytes,
        header_bytes,
    })
}

/// `hint` is a size that the cells are said to have.
pub fn find(excerpts: &[Excerpt], hint: Option<usize>) -> Result<Grid, Reason> {
    let mut blocks: Vec<Range<u64>> = excerpts.iter().map(|it| it.block.clone()).collect();
    blocks.sort_unstable_by_key(|it| it.start);
    blocks.dedup();
    let kinds_of = |it: &Excerpt| {
        let kinds = it.words.iter().map(|&word| Kind::of(word, &blocks));
        ((it.address - it.block.start) as usize / 8, kinds.collect())
    };
    let kinds = Kinds(excerpts.iter().map(kinds_of).collect());
    let all = kinds.columns(1)[0];
    let (words, pointers) = (
        all.iter().sum::<u32>() as usize,
        count(&all, &POINTERS) as usize,
    );
    let filled = words - all[Kind::Zero as usize] as usize;
    let hint = hint.filter(|it| it.is_multiple_of(8) && (8..=MAX_OBJECT_BYTES).contains(it));
    let is_table = filled >= TELLING_POINTERS && filled == all[Kind::Pooled as usize] as usize;
    if filled < TELLING_WORDS && !is_table {
        return Err(Reason::Unfilled);
    }
    let (links, found) = (grid_of_links(excerpts, &blocks), kinds.period(words));
    let told = (links.map(|it| it.cell_bytes).into_iter().chain(hint)).map(|it| kinds.fit(it / 8));
    // What the program says wins, unless it is plainly a part of a cell.
    let fit = (told.into_iter().find(|it| it.share <= found.share + 0.2)).unwrap_or(found);
    let is_linked = 32 * pointers >= filled;
    if fit.share <= 0.75 && is_linked || fit.share <= 0.5 && found.period > 1 {
        let (cell_bytes, block) = (8 * fit.period, &excerpts[0].block);
        let rest = (block.end - block.start) as usize % cell_bytes / 8 * 8;
        let unlinked = Grid {
            cell_bytes,
            header_bytes: rest,
        };
        return Ok(links
            .filter(|it| it.cell_bytes == cell_bytes)
            .unwrap_or(unlinked));
    }
    let is_mostly = |kind: Kind| 2 * all[kind as usize] as usize > filled;
    Err(match () {
        _ if is_mostly(Kind::Text) => Reason::Text,
        _ if is_mostly(Kind::Float) => Reason::FloatingPoint,
        _ if is_mostly(Kind::Noise) => Reason::Hashed,
        _ if !is_linked => Reason::Numbers,
        _ if found.period == 1 => Reason::MixedCells,
        _ => Reason::LittleSaved,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: u64 = 0x5555_4321_0000;
    const FOREIGN: u64 = 0x7f00_1234_0000;

    /// One block, of a header and then the cells that `cell` makes from their number.
    fn block(
        header: &[u64],
        mut cell: impl FnMut(u64, &mut fastrand::Rng) -> Vec<u64>,
    ) -> [Excerpt; 1] {
        let (mut random, mut words) = (fastrand::Rng::with_seed(1), header.to_vec());
        (0..1000).for_each(|number| words.extend(cell(number, &mut random)));
        let block = START..START + 8 * words.len() as u64;
        words.truncate(4096);
        let address = START;
        [Excerpt {
            block,
            address,
            words,
        }]
    }

    fn grid(cell_bytes: usize, header_bytes: usize) -> Result<Grid, Reason> {
        Ok(Grid {
            cell_bytes,
            header_bytes,
        })
    }

    #[test]
    fn finds_every_period_from_the_kinds_alone() {
        for words in 2..=10 {
            let cell = |_, random: &mut fastrand::Rng| {
                let mut cell = vec![FOREIGN + 16 * random.u64(..9999)];
                cell.extend((2..words).map(|_| random.u64(1..100)));
                cell.push(random.u64(..));
                cell
            };
            assert_eq!(find(&block(&[], cell), None), grid(8 * words, 0));
        }
    }

    #[test]
    fn a_cell_that_is_mostly_zeros_is_not_taken_for_two() {
        let cell = |_, random: &mut fastrand::Rng| {
            let mut cell = vec![0; 14];
            (cell[0], cell[7]) = (FOREIGN + 16 * random.u64(..9999), random.u64(1..100));
            (cell[1], cell[12]) = (random.u64(1..100), FOREIGN + 16 * random.u64(..9999));
            (cell[8], cell[13]) = (random.u64(1..100), random.u64(1..100));
            cell[6] = random.u64(1..100);
            cell
        };
        assert_eq!(find(&block(&[], cell), None), grid(112, 0));
    }

    #[test]
    fn a_cell_whose_halves_are_much_alike_is_not_taken_for_two() {
        let cell = |_, random: &mut fastrand::Rng| {
            let pointer = FOREIGN + 16 * random.u64(..9999);
            vec![pointer, 0, 0, 0, 7, 0, 0, pointer, 0, 0, 9, 0, 3, 0]
        };
        assert_eq!(find(&block(&[], cell), None), grid(112, 0));
    }

    #[test]
    fn cells_that_are_used_in_a_long_order_keep_their_own_size() {
        let cell = |number: u64, random: &mut fastrand::Rng| {
            let last = if number % 13 < 4 {
                random.u64(1..100)
            } else {
                FOREIGN
            };
            vec![FOREIGN + 16 * random.u64(..9999), random.u64(1..100), last]
        };
        assert_eq!(find(&block(&[], cell), None), grid(24, 0));
    }

    #[test]
    fn links_tell_the_size_of_cells_that_are_all_pointers_and_the_header() {
        let link = |random: &mut fastrand::Rng| START + 16 + 40 * random.u64(..1000);
        let cells = block(&[START, 7], |_, random| {
            (0..5).map(|_| link(random)).collect()
        });
        assert_eq!(find(&cells, None), grid(40, 16));
    }

    #[test]
    fn a_hint_counts_unless_it_cuts_the_cells() {
        let pointers = block(&[], |number, _| vec![FOREIGN + 16 * number; 2]);
        assert_eq!(find(&pointers, None), grid(8, 0));
        assert_eq!(find(&pointers, Some(16)), grid(16, 0));
        let cell =
            |number: u64, random: &mut fastrand::Rng| vec![FOREIGN + number, random.u64(..), 1];
        assert_eq!(find(&block(&[], cell), Some(8)), grid(24, 0));
    }

    #[test]
    fn names_what_is_not_cells() {
        let reason =
            |word: fn(&mut fastrand::Rng) -> u64| find(&block(&[], |_, it| vec![word(it)]), None);
        assert_eq!(reason(|_| 0), Err(Reason::Unfilled));
        assert_eq!(reason(|it| it.u64(..)), Err(Reason::Hashed));
        assert_eq!(reason(|it| it.u64(..5000)), Err(Reason::Numbers));
        assert_eq!(reason(|it| it.f64().to_bits()), Err(Reason::FloatingPoint));
        let text =
            |it: &mut fastrand::Rng| u64::from_le_bytes([(); 8].map(|()| it.lowercase() as u8));
        assert_eq!(reason(text), Err(Reason::Text));
        let mixed = |it: &mut fastrand::Rng| [FOREIGN, 5, 5, it.u64(..)][it.usize(..4)];
        assert_eq!(reason(mixed), Err(Reason::MixedCells));
    }
}
