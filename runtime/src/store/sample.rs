//! The objects that a pool's first layout is chosen from, and how far their links lead.

use analysis::layout::{Encoding, Field};
use emitter::descriptors::{GROUP, HOP_TO_ITSELF};

use super::touched::Touched;
use super::{Handle, Home, codec};
use crate::policy::hops;

/// Some groups of a pool that [`Handle::is_wide`]: each one's number, and which of its objects hold values.
/// Other threads may be writing to them, and a conversion finds what a layout has missed.
pub struct Sample {
    pub pool: Handle,
    pub groups: Vec<(u64, u64)>,
}

impl Sample {
    /// At most about `bytes`, spread evenly, with the newest objects among them.
    pub fn of(pool: Handle, bytes: u64, live: impl Fn(u64) -> u64) -> Self {
        let touched = Touched::in_view(Home(pool, None), 1..pool.objects());
        let runs = touched.groups();
        let groups: u64 = runs.iter().map(|run| run.end - run.start).sum();
        let step = (groups * GROUP * pool.stride() as u64)
            .div_ceil(bytes)
            .max(1) as usize;
        let mut numbers: Vec<u64> = runs.iter().cloned().flatten().rev().step_by(step).collect();
        numbers.reverse();
        let numbers = numbers.into_iter();
        let groups = numbers.map(|number| (number, live(number) & !u64::from(number == 0)));
        Self {
            pool,
            groups: groups.collect(),
        }
    }

    pub(super) fn indices(&self) -> impl Iterator<Item = u64> {
        self.groups.iter().flat_map(|&(number, live)| {
            let objects = (0..GROUP).filter(move |it| live >> it & 1 != 0);
            objects.map(move |it| number * GROUP + it)
        })
    }

    /// One object of each group.
    fn some_indices(&self) -> impl Iterator<Item = u64> {
        let groups = self.groups.iter().filter(|it| it.1 != 0);
        groups.map(|&(number, live)| {
            // Not always the same one, since a structure may repeat in groups.
            let nth = number + u64::from(live.rotate_right(number as u32).trailing_zeros());
            number * GROUP + nth % GROUP
        })
    }

    /// The hop that has a code for nearly all values of the word at `offset`, if there is one.
    pub(super) fn hop_at(&self, offset: usize) -> Option<Field> {
        let target = self.pool.id;
        let hop = |usual| Field::new(offset, 8, Encoding::Hop { target, usual });
        // SAFETY: the pool is wide.
        let value = |index| unsafe { self.pool.address(index).word(offset) };
        let code = |index| codec::encode(&hop(None), index, value(index));
        let objects = self.groups.iter().map(|it| u64::from(it.1.count_ones()));
        let mut exceptions = self.indices().filter(|&it| code(it).is_none());
        if exceptions
            .nth(hops::exceptions_at_first(objects.sum()))
            .is_some()
        {
            return None;
        }
        let codes = self.some_indices().filter_map(code).filter(|&it| it != 0);
        let distances = codes.map(|it| (it as u8).wrapping_sub(HOP_TO_ITSELF) as i8);
        Some(hop(hops::usual_distance(distances.collect())))
    }

    /// How far each pointer into a pool leads, from some objects.
    pub(super) fn link_lengths(&self) -> impl Iterator<Item = u64> {
        self.some_indices().flat_map(|index| {
            let object = self.pool.address(index);
            // SAFETY: the pool is wide.
            let words = (0..self.pool.stride())
                .step_by(8)
                .map(move |at| unsafe { object.word(at) });
            words
                .filter(|&it| super::containing(it).is_some())
                .map(move |it| it.abs_diff(object.0))
        })
    }
}
