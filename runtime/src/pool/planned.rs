//! Whether a pool that already has objects takes its planned layout.
//!
//! A rewritten file has code for that layout, but waits for the threshold like any run. By then the
//! objects may hold values that the plan did not expect, or may call for a much smaller layout.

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
        self.pool.used.load(Relaxed) * GROUP
    }

    fn bytes_in_use(self) -> u64 {
        self.generation().map_or(self.wide_bytes(), |generation| {
            self.objects() * generation.layout.record_bytes() as u64
        })
    }
}

impl Engine {
    /// Compresses a wide pool, whatever its size, if it can have its planned layout.
    pub fn compress_as_planned(&mut self, id: PoolId) {
        let Some(fields) = (self.planned_fields(id)).filter(|_| self.obstacle(id).is_none()) else {
            return;
        };
        let frozen = self.freeze(super::get(id));
        let suits = self.suits(super::get(id), &frozen, &fields);
        self.thaw(frozen);
        if suits {
            self.compress(id);
        }
    }

    pub(super) fn suits(&mut self, pool: Handle, frozen: &Frozen, fields: &[Field]) -> bool {
        let is_good = |layout: Layout| {
            layout.is_worthwhile()
                && self.is_nearly_smallest(pool, frozen, &layout)
                && (layout.fields().iter()).all(|field| self.holds_all(pool, frozen, field))
        };
        frozen.live.is_empty()
            || standalone::program().is_some()
                && Layout::new(pool.stride(), fields, packing()).is_ok_and(is_good)
    }

    fn is_nearly_smallest(&mut self, pool: Handle, frozen: &Frozen, layout: &Layout) -> bool {
        let bytes = |fields: &[Field]| fields.iter().map(Field::bytes).sum::<usize>();
        let mut excess = 0;
        for offset in (0..pool.stride()).step_by(8) {
            let planned = layout.overlapping(offset, 8);
            let hints = self.word(pool.id, offset).hints;
            let census = self.count(pool, frozen, offset);
            let needed = bytes(&census.choose(offset, hints, &self.heap()));
            // Links, and numbers that are all alike so far, are often filled in by a later pass.
            let is_pending = match planned[0].encoding {
                Encoding::Index { .. } => true,
                encoding => encoding == Encoding::Raw && needed == 0,
            };
            if !is_pending {
                excess += bytes(planned).saturating_sub(needed) as u64;
            }
        }
        let others = (0..self.pools.len() as PoolId).filter(|&id| id != pool.id);
        let total = others.map(|id| super::get(id).bytes_in_use()).sum::<u64>()
            + pool.objects() * (layout.record_bytes() as u64 - excess);
        pool.objects() * excess * TOLERANCE <= total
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
