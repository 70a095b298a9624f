//! Which parts of a pool of blocks are free. All numbers are bytes from its first cell.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Default)]
pub struct Extents {
    /// The free ones below `top`, by start with their ends. No two touch, and none reaches `top`.
    by_start: BTreeMap<u64, u64>,
    /// The same as (length, start).
    by_len: BTreeSet<(u64, u64)>,
    /// All from here on is free.
    top: u64,
}

impl Extents {
    fn remove(&mut self, start: u64) -> Option<u64> {
        let end = self.by_start.remove(&start)?;
        self.by_len.remove(&(end - start, start));
        Some(end)
    }

    fn insert(&mut self, Range { start, end }: Range<u64>) {
        if start < end {
            self.by_start.insert(start, end);
            self.by_len.insert((end - start, start));
        }
    }

    /// The best fit.
    pub fn take(&mut self, len: u64) -> Range<u64> {
        let start = (self.by_len.range((len, 0)..).next()).map_or(self.top, |it| it.1);
        self.take_at(start..start + len);
        start..start + len
    }

    /// Says whether `wanted` was the start of a free extent.
    pub fn take_at(&mut self, wanted: Range<u64>) -> bool {
        if wanted.start == self.top {
            self.top = wanted.end;
            return true;
        }
        let fits = (self.by_start.get(&wanted.start)).is_some_and(|&end| end >= wanted.end);
        if let Some(end) = fits.then(|| self.remove(wanted.start)).flatten() {
            self.insert(wanted.end..end);
        }
        fits
    }

    pub fn give_back(&mut self, mut extent: Range<u64>) {
        if extent.is_empty() {
            return;
        }
        if let Some((&start, &end)) = self.by_start.range(..extent.start).next_back()
            && end == extent.start
        {
            self.remove(start);
            extent.start = start;
        }
        extent.end = self.remove(extent.end).unwrap_or(extent.end);
        match extent.end == self.top {
            true => self.top = extent.start,
            false => self.insert(extent),
        }
    }

    pub fn count(&self) -> usize {
        self.by_start.len()
    }

    /// All that is free below `end`.
    pub fn free_below(&self, end: u64) -> impl Iterator<Item = Range<u64>> {
        let below_top = self.by_start.iter().map(|(&start, &end)| start..end);
        below_top.chain((self.top < end).then_some(self.top..end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_map_of_every_byte() {
        let mut random = fastrand::Rng::with_seed(16);
        let (mut extents, mut is_used) = (Extents::default(), vec![false; 1 << 14]);
        let mut taken: Vec<Range<u64>> = Vec::new();
        for _ in 0..3000 {
            let mut mark = |range: Range<u64>, used: bool| {
                for byte in &mut is_used[range.start as usize..range.end as usize] {
                    assert_ne!(std::mem::replace(byte, used), used);
                }
            };
            let (nth, len) = (random.usize(..taken.len().max(1)), random.u64(1..40));
            match random.u8(..5) {
                0 | 1 if !taken.is_empty() => {
                    mark(taken[nth].clone(), false);
                    extents.give_back(taken.swap_remove(nth));
                }
                2 if !taken.is_empty() => {
                    let more = taken[nth].end..taken[nth].end + len;
                    if extents.take_at(more.clone()) {
                        taken[nth].end = more.end;
                        mark(more, true);
                    }
                }
                _ => {
                    taken.push(extents.take(len));
                    mark(taken[taken.len() - 1].clone(), true);
                }
            }
            let runs = is_used.chunk_by(|a, b| a == b).filter(|run| !run[0]);
            let free = extents.free_below(is_used.len() as u64);
            assert!(
                runs.map(|run| run.len() as u64)
                    .eq(free.map(|it| it.end - it.start))
            );
        }
    }
}
