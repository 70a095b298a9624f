//! The snapshots of regions. Code has one for every few bytes, so each is kept as its differences from
//! the one before.

use std::ops::Range;

/// A search reads no more than this many.
const RUN: usize = 16;

/// A snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Point {
    pub offset: u32,
    pub original: i32,
    pub way: u32,
}

/// Some points that are decoded together.
struct Run {
    /// That of the first.
    offset: u32,
    start: u32,
}

#[derive(Default)]
pub struct Points {
    runs: Vec<Run>,
    /// In postcard's form, where small numbers take one byte.
    encoded: Vec<u8>,
}

impl Points {
    /// `points` are in order of their offsets. Returns what names them.
    pub fn append(&mut self, points: &[Point]) -> Range<u32> {
        let first = self.runs.len() as u32;
        for run in points.chunks(RUN) {
            let (offset, start) = (run[0].offset, self.encoded.len() as u32);
            self.runs.push(Run { offset, start });
            let mut last = Point {
                offset,
                ..Point::default()
            };
            for &point in run {
                let step = (
                    point.offset - last.offset,
                    point.original.wrapping_sub(last.original),
                    point.way.wrapping_sub(last.way) as i32,
                );
                self.encoded = postcard::to_extend(&step, std::mem::take(&mut self.encoded))
                    .expect("a list has room");
                last = point;
            }
        }
        first..self.runs.len() as u32
    }

    fn run(&self, number: usize) -> impl Iterator<Item = Point> {
        let Run { offset, start } = self.runs[number];
        let end = self
            .runs
            .get(number + 1)
            .map_or(self.encoded.len(), |it| it.start as usize);
        let (mut bytes, mut point) = (
            &self.encoded[start as usize..end],
            Point {
                offset,
                ..Point::default()
            },
        );
        std::iter::from_fn(move || {
            let step: (u32, i32, i32);
            (step, bytes) = postcard::take_from_bytes(bytes).ok()?;
            point = Point {
                offset: point.offset + step.0,
                original: point.original.wrapping_add(step.1),
                way: point.way.wrapping_add_signed(step.2),
            };
            Some(point)
        })
    }

    pub fn of(&self, name: &Range<u32>) -> impl Iterator<Item = Point> {
        name.clone().flat_map(|number| self.run(number as usize))
    }

    /// The last of them at or before `offset`.
    pub fn before(&self, name: &Range<u32>, offset: u64) -> Option<Point> {
        let runs = &self.runs[name.start as usize..name.end as usize];
        let number = runs
            .partition_point(|it| u64::from(it.offset) <= offset)
            .checked_sub(1)?;
        (self.run(name.start as usize + number))
            .take_while(|it| u64::from(it.offset) <= offset)
            .last()
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.runs[..]) + self.encoded.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_finds_what_a_plain_list_would() {
        let (mut random, mut points) = (fastrand::Rng::with_seed(1), Points::default());
        let mut lists = Vec::new();
        for _ in 0..60 {
            let mut offset = 0;
            let point = |_| {
                offset += random.u32(1..200);
                Point {
                    offset,
                    original: random.i32(..) >> random.u32(..32),
                    way: random.u32(..) >> random.u32(..32),
                }
            };
            let list: Vec<Point> = (0..lists.len()).map(point).collect();
            lists.push((points.append(&list), list));
        }
        for (name, list) in lists {
            assert_eq!(points.of(&name).collect::<Vec<_>>(), list);
            for offset in (0..7000).step_by(7) {
                let expected = list.iter().rfind(|it| u64::from(it.offset) <= offset);
                assert_eq!(points.before(&name, offset), expected.copied());
            }
        }
    }
}
