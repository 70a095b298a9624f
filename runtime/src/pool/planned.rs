//! Which planned layout, if any, a pool takes when it already has objects.
//!
//! A rewritten file has code for the plan's layout and for some narrower ones, but waits for the
//! threshold like any run. By then the objects may hold values that none of them expected, or may
//! call for a much smaller layout.

use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::{Encoding, Field, Layout, Packing, low_bytes};
use emitter::PoolId;

use super::switch::Frozen;
use super::{GROUP, Handle, Space, codec};
use crate::engine::{Engine, THREADED};
use crate::{standalone, sys};

/// The planned layout may cost one part in this many of all pools' memory.
const TOLERANCE: u64 = 12;

pub fn packing() -> Packing {
    if THREADED.load(Relaxed) {
        Packing::Aligned
    } else {
        Packing::Tight
    }
}

impl Space {
    pub fn reserve_generations(&mut self, count: u32) {
        self.next_generation += count;
    }
}

impl Handle {
    fn objects(self) -> u64 {
        self.groups_used() * GROUP
    }

    fn bytes_in_use(self) -> u64 {
        self.generation().map_or(self.wide_bytes(), |generation| {
            self.objects() * generation.layout.record_bytes() as u64
        })
    }
}

/// The most layouts that one pool has code for.
pub const MAX_ALTERNATIVES: usize = 32;

/// `fields`, and then the same with some of its integers narrower, likeliest first. The DS Graph
/// cannot tell a flag from a count, and the difference can be a third of a record.
pub fn alternatives(fields: &[Field]) -> Vec<Vec<Field>> {
    let is_integer = |field: &Field| {
        matches!(field.encoding, Encoding::Narrow { .. } | Encoding::Raw) && field.bytes() == 4
    };
    let integers: Vec<usize> = (0..fields.len())
        .filter(|&it| is_integer(&fields[it]))
        .collect();
    let mut all = vec![fields.to_vec()];
    for bytes in [1, 2] {
        if (usize::from(bytes) + 1).saturating_pow(integers.len() as u32) > MAX_ALTERNATIVES {
            break;
        }
        for &position in &integers {
            let mut narrower = all.clone();
            narrower.retain(|other| other[position] == fields[position]);
            for other in &mut narrower {
                other[position].encoding = Encoding::Narrow {
                    bytes,
                    signed: false,
                };
            }
            all.extend(narrower);
        }
    }
    all
}

impl Engine {
    /// Compresses a wide pool, whatever its size, if it can have a planned layout.
    pub fn compress_as_planned(&mut self, id: PoolId) {
        if self.obstacle(id).is_none() {
            let frozen = self.freeze(super::get(id));
            let fields = self.suitable_fields(super::get(id), &frozen);
            self.thaw(frozen);
            if fields.is_some() {
                self.compress(id);
            }
        }
    }

    /// The roomiest planned layout that is small enough, so that it is the last to widen.
    pub(super) fn suitable_fields(&mut self, pool: Handle, frozen: &Frozen) -> Option<Vec<Field>> {
        let planned = self.planned_fields(pool.id)?;
        if frozen.live.is_empty() {
            return Some(planned);
        }
        standalone::program()?;
        let layout = |fields: &[Field]| Layout::new(pool.stride(), fields, packing()).ok();
        let most = self.affordable_bytes(pool, frozen, &layout(&planned)?)?;
        let mut layouts: Vec<Layout> = (alternatives(&planned).iter().enumerate())
            .filter(|&(number, _)| number == 0 || self.code.has_code_for(pool.id, number))
            .filter_map(|(_, fields)| layout(fields))
            .filter(|layout| layout.is_worthwhile() && layout.record_bytes() as u64 <= most)
            .collect();
        layouts.sort_by_key(|layout| std::cmp::Reverse(layout.record_bytes()));
        let mut candidates = layouts.iter().map(|layout| layout.fields().to_vec());
        candidates.find(|fields| {
            fields
                .iter()
                .all(|field| self.holds_all(pool, frozen, field))
        })
    }

    /// The largest record that is within [`TOLERANCE`] of what the objects call for.
    fn affordable_bytes(&mut self, pool: Handle, frozen: &Frozen, planned: &Layout) -> Option<u64> {
        let mut fields = Vec::new();
        for (offset, census) in (0..).step_by(8).zip(self.count(pool, frozen)) {
            let (planned, hints) = (
                planned.overlapping(offset, 8),
                self.word(pool.id, offset).hints,
            );
            let needed = census.choose(offset, hints, &self.heap());
            // Links, and numbers that are all alike so far, are often filled in by a later pass.
            let is_pending = match planned[0].encoding {
                Encoding::Index { .. } => true,
                encoding => encoding == Encoding::Raw && needed.iter().all(|it| it.bytes() == 0),
            };
            fields.extend(if is_pending { planned } else { &needed });
        }
        let needed = Layout::new(pool.stride(), &fields, packing())
            .ok()?
            .record_bytes() as u64;
        let others = (0..self.pools.len() as PoolId).filter(|&id| id != pool.id);
        let others: u64 = others.map(|id| super::get(id).bytes_in_use()).sum();
        Some(needed + (needed + others / pool.objects().max(1)) / TOLERANCE)
    }

    /// Whether `field` can hold every object's value, with new windows where it takes them.
    fn holds_all(&mut self, pool: Handle, frozen: &Frozen, field: &Field) -> bool {
        let takes_windows = matches!(
            field.encoding,
            Encoding::Window | Encoding::Index { outliers: true, .. }
        );
        let is_live =
            |index: &u64| frozen.live[(index / GROUP) as usize] >> (index % GROUP) & 1 != 0;
        (0..frozen.live.len() as u64 * GROUP)
            .filter(is_live)
            .all(|index| {
                let address = pool.address(index) + (field.start() / 8 * 8) as u64;
                // SAFETY: the wide view is frozen, and readable.
                let word = unsafe { *(address as *const u64) };
                let value = (word >> (field.start() % 8 * 8)) & low_bytes(field.size.into());
                codec::encode(field, value).is_some()
                    || takes_windows
                        && (super::containing(value).is_some() || sys::is_mapped(value))
                        && self.space.windows.cover(value).is_some()
                        && codec::encode(field, value).is_some()
            })
    }
}
