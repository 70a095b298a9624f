//! Which planned layout, if any, a pool takes when it already has objects.
//!
//! A rewritten file has code for the plan's layout and for some narrower ones, but waits for the
//! threshold like any run. By then the objects may hold values that none of them expected, or may
//! call for a much smaller layout.

use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::{Encoding, Field, Layout};
use emitter::PoolId;

use super::Planned;
use crate::host::rewritten;
use crate::jit::ahead::Ahead;
use crate::os::phase::THREADED;
use crate::policy::Policy;
use crate::store::{self, Handle, Sample, Store, packing};

/// Each takes a pool's number from the start, and most numbers should be left for other sites.
pub const RESERVED_POOLS: usize = 128;
/// The most layouts that one pool has code for.
const MAX_ALTERNATIVES: usize = 32;

/// The generation that is reserved for one of the alternatives to a pool's planned layout.
pub fn generation_number(pool: PoolId, alternative: usize, threaded: bool) -> u32 {
    2 * (usize::from(pool) * MAX_ALTERNATIVES + alternative) as u32 + u32::from(threaded)
}

/// `--index-bits 16`, for a planned field.
pub fn shorten_index(field: &mut Field) {
    if let Encoding::Index {
        bytes,
        outliers: false,
        ..
    } = &mut field.encoding
    {
        *bytes = 2;
    }
}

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

impl Planned {
    /// Gives a rewritten file's pools and first generations the numbers that its code uses.
    pub fn reserve(&mut self, store: &mut Store, policy: &mut Policy) {
        let laid_out = self
            .pools
            .iter()
            .enumerate()
            .filter(|it| it.1.is_compressed());
        let named = laid_out.flat_map(|(position, pool)| pool.targets().chain([position]));
        let last = rewritten::program().and_then(|_| named.max());
        let pools = last.map_or(0, |it| (it + 1).min(RESERVED_POOLS));
        (0..pools).for_each(|position| _ = self.pool(position, store, policy));
        store.next_generation += generation_number(pools as PoolId, 0, false);
    }

    /// The reserved number for a new generation of `id`, if there is one for its layout.
    pub fn reserved_generation(&mut self, id: PoolId, layout: &Layout) -> Option<u32> {
        rewritten::program().filter(|_| usize::from(id) < RESERVED_POOLS)?;
        let is_same =
            |it: &Vec<_>| Layout::new(layout.stride(), it, packing()).is_ok_and(|it| it == *layout);
        let alternative = alternatives(self.layout(id)?).iter().position(is_same)?;
        let number = generation_number(id, alternative, THREADED.load(Relaxed));
        (!self.used_generations.contains(&number)).then(|| self.used_generations.push(number))?;
        Some(number)
    }
}

/// The roomiest variant of the `planned` fields that is small enough, so that it is the last to widen.
pub fn suitable(
    planned: Vec<Field>,
    sample: &Sample,
    store: &mut Store,
    ahead: &Ahead,
) -> Option<Vec<Field>> {
    if sample.groups.is_empty() {
        return Some(planned);
    }
    let pool = rewritten::program().map(|_| sample.pool)?;
    let layout = |fields: &[Field]| Layout::new(pool.stride(), fields, packing()).ok();
    let most = largest_record(sample, &layout(&planned)?, store)?;
    let has_code = |number| {
        let generation = generation_number(pool.id, number, THREADED.load(Relaxed));
        ahead.has_code_for((pool.id, generation))
    };
    let mut layouts: Vec<Layout> = (alternatives(&planned).iter().enumerate())
        .filter(|&(number, _)| number == 0 || has_code(number))
        .filter_map(|(_, fields)| layout(fields))
        .filter(|layout| layout.is_worthwhile() && layout.record_bytes() as u64 <= most)
        .collect();
    layouts.sort_by_key(|layout| std::cmp::Reverse(layout.record_bytes()));
    let mut candidates = layouts.iter().map(|layout| layout.fields().to_vec());
    candidates.find(|fields| fields.iter().all(|field| store.holds_all(sample, field)))
}

fn largest_record(sample: &Sample, planned: &Layout, store: &mut Store) -> Option<u64> {
    let (pool, mut fields) = (sample.pool, Vec::new());
    for (offset, needed) in (0..).step_by(8).zip(store.estimate_fields(sample)) {
        let planned = planned.overlapping(offset, 8);
        // Links, and numbers that are all alike so far, are often filled in by a later pass.
        let is_pending = match planned[0].encoding {
            Encoding::Index { .. } => true,
            encoding => encoding == Encoding::Raw && needed.iter().all(|it| it.bytes() == 0),
        };
        fields.extend(if is_pending { planned } else { &needed });
    }
    let needed = Layout::new(pool.stride(), &fields, packing()).ok()?;
    let others = store::all().filter(|it| it.id != pool.id);
    let share = others.map(Handle::bytes_in_use).sum::<u64>() / pool.objects().max(1);
    Some(Policy::largest_planned_record(
        needed.record_bytes() as u64,
        share,
    ))
}
