//! Plans how an access finds its record: a chain of attempts, cheapest first.

use std::rc::Rc;

use analysis::layout::Field;
use iced_x86::Code;
use lifter::x86::forms;

use super::clearing::Clearing;
use super::shape::{Access, Shape};
use crate::declined::Declined;
use crate::descriptors::PoolId;
use crate::lower::encodings::Piece;
use crate::lower::passes::prefetch::{self, Link};
use crate::options::{Pass, Tier};
use crate::program::fact::Target;

/// How many of an instruction's pools get code of their own.
fn pools_in_line(tier: Tier) -> usize {
    match tier {
        Tier::Cold | Tier::Warm => 0,
        Tier::Hot => 6,
        Tier::Full => 40,
    }
}

/// Up to this many pools are tried in turn. With more, the address says which to try.
const MAX_TRIED_POOLS: usize = 2;
/// Up to this many are picked from the smallest up. More would be too many tests to pass for the largest.
const MAX_SMALLEST_FIRST: usize = 4;
/// Up to this many offsets in a pool get a test each.
const MAX_FIXED_OFFSETS: usize = 2;
const MAX_SHAPES: usize = 8;
/// An offset table's entry is a shape's number above this many bits of record offset.
pub const SHAPE_SHIFT: u32 = 12;

pub enum Attempt {
    /// The operand is at one offset in an object.
    Fixed(PoolId, usize),
    Array(Array),
    Varying(Varying),
    /// A masked store clears some words from one offset.
    Clear(Vec<Clearing>),
    /// The pool's number in the operand's address picks the attempts.
    ByPool(Vec<(PoolId, Rc<[Attempt]>)>),
    /// The operand is in any hidden pool, and the runtime does the work.
    Generic(Declined),
}

/// The operand's index register picks one of `count` like fields.
pub struct Array {
    pub pool: PoolId,
    pub base_offset: i32,
    /// Where the first element is in an object, and the index that picks it.
    pub offset: usize,
    pub first_index: i32,
    /// An element is `1 << step_bits` steps of the index register.
    pub step_bits: u32,
    pub count: i32,
    pub shape: Shape,
    pub record_offset: i64,
    pub record_step: usize,
}

/// The operand is anywhere in an object, and a table gives the shape at each offset.
pub struct Varying {
    pub pool: PoolId,
    pub shapes: Vec<Shape>,
    pub table: Vec<u16>,
    /// The array of links that a loop goes through with it, if any.
    pub links: Vec<Link>,
}

impl Access<'_> {
    /// Adds the attempts that the instruction's fact calls for.
    pub fn plan(self, attempts: &mut Vec<Attempt>) {
        let (program, must_be_inline) = (self.inputs.program, self.is_atomic());
        let fact = program.fact(self.node.address());
        let fact = fact.expect("only a fact makes an instruction touch a pool");
        let targets = (fact.targets.iter()).filter(|it| program.compressed(it.pool).is_some());
        let (pools, in_line) = (targets.clone().count(), pools_in_line(program.tier()));
        let mut covered = match pools {
            _ if must_be_inline || pools <= in_line => Ok(()),
            _ if in_line == 0 => Err(Declined::NotHot),
            _ => Err(Declined::TooManyPools),
        };
        // A large program's accesses are often in a library, and mostly to no pool. They would fail every test.
        let places: usize = targets.clone().map(|it| it.offsets.len()).sum();
        let is_picked =
            !must_be_inline && (pools > MAX_TRIED_POOLS || places > 1 && program.is_metered());
        let mut cases = Vec::new();
        for target in targets.take(if must_be_inline { pools } else { in_line }) {
            let mut own = Vec::new();
            let is_whole = self.plan_target(target, attempts, &mut own);
            covered = covered.and(is_whole);
            if !is_picked {
                attempts.append(&mut own);
            } else if !own.is_empty() {
                own.extend(is_whole.err().map(Attempt::Generic));
                cases.push((target.pool, own.into()));
            }
        }
        // Each test that parts the largest pool from the rest is a toss-up, and so is the next one. With the largest
        // last, an access is mispredicted once at most, and not at all for that pool.
        if (MAX_TRIED_POOLS + 1..=MAX_SMALLEST_FIRST).contains(&cases.len()) {
            cases.reverse();
        }
        if !cases.is_empty() {
            attempts.push(Attempt::ByPool(cases));
        }
        // One that has met several pools will meet more. A sample tells of those more cheaply than a fault.
        if pools > 1 && program.is_metered() {
            covered = covered.and(Err(Declined::TooManyPools));
        }
        attempts.extend(
            covered
                .err()
                .filter(|_| !must_be_inline)
                .map(Attempt::Generic),
        );
    }

    /// Fails unless the attempts that it adds cover every offset that was seen.
    fn plan_target(
        self,
        target: &Target,
        earlier: &[Attempt],
        attempts: &mut Vec<Attempt>,
    ) -> Result<(), Declined> {
        let (pool, mut covered) = (target.pool, Ok(()));
        let seen = target.offsets.iter().map(|&offset| usize::from(offset));
        if forms::is_byte_masked_store(&self.node.instruction) {
            for (position, offset) in seen.enumerate() {
                // Any number of whole words, the most first.
                let clearings: Vec<_> = ((1..=self.node.operand().size / 8).rev())
                    .filter(|_| position < MAX_FIXED_OFFSETS)
                    .filter_map(|words| Clearing::of(self.inputs, pool, offset, 8 * words))
                    .collect();
                match clearings.is_empty() {
                    true => covered = Err(Declined::NotClearing),
                    false => attempts.push(Attempt::Clear(clearings)),
                }
            }
            return covered;
        }
        let mut offsets = Vec::new();
        for offset in seen {
            covered = covered.and(self.shape_at(pool, offset).map(|_| offsets.push(offset)));
        }
        if let Some(&first) = offsets.first() {
            offsets.extend(Vec::from_iter(
                self.walked(pool, first).filter(|it| !offsets.contains(it)),
            ));
        }
        let is_planned = |it: &Attempt| matches!(it, Attempt::Array(array) if array.pool == pool);
        if !offsets.is_empty() && !earlier.iter().any(is_planned) {
            attempts.extend(self.array(pool, target.extent, Some(offsets[0])));
        }
        if offsets.len() <= MAX_FIXED_OFFSETS {
            attempts.extend(offsets.iter().map(|&offset| Attempt::Fixed(pool, offset)));
            return covered;
        }
        // The routines have the same table, and no code for each shape.
        if self.inputs.program.tier() != Tier::Full && !self.is_atomic() {
            return Err(Declined::NotHot);
        }
        let varying = self.varying(pool, &offsets);
        if offsets.iter().any(|&it| varying.table[it] == u16::MAX) {
            covered = Err(Declined::TooManyShapes);
        }
        attempts.push(Attempt::Varying(varying));
        covered
    }

    /// The offsets of the array of pointers around `seen`, if a loop steps its base through that. Learning them one by
    /// one would have the region emitted again for each, and for each copy of a recursive function that is inlined.
    fn walked(self, pool: PoolId, seen: usize) -> impl Iterator<Item = usize> {
        let (node, program) = (self.node, self.inputs.program);
        let mut arrays = (self.inputs.layout(pool).fields())
            .chunk_by(|a, b| a.target().is_some() && a.target() == b.target());
        let array = arrays
            .find(|array| array.iter().any(|it| it.start() == seen))
            .filter(|array| {
                array.len() > MAX_FIXED_OFFSETS
                    && program.tier() == Tier::Full
                    && node.index().is_none()
                    && node.instruction.code() == Code::Mov_r64_rm64
                    && node.outlook(program).steps
            });
        array.into_iter().flatten().map(Field::start)
    }

    fn varying(self, pool: PoolId, seen: &[usize]) -> Varying {
        // Offsets that were seen a step apart foretell the others at that step.
        let step = (seen.iter()).fold(0, |step, it| greatest_divisor(step, it.abs_diff(seen[0])));
        let stride = self.inputs.program.stride(pool);
        let (mut shapes, mut table) = (Vec::new(), vec![u16::MAX; stride]);
        for offset in (seen.iter().copied()).chain((seen[0] % step..stride).step_by(step)) {
            if let Ok((shape, record_offset)) = self.element_at(pool, offset)
                && let number = shapes.iter().take_while(|&known| *known != shape).count()
                && number < MAX_SHAPES
            {
                shapes.extend((number == shapes.len()).then_some(shape));
                table[offset] = (number << SHAPE_SHIFT | record_offset) as u16;
            }
        }
        Varying {
            pool,
            shapes,
            table,
            links: prefetch::walked_links(self.inputs, self.node, pool, seen[0]),
        }
    }

    /// The run of like fields around `seen`, or around the element that index 0 picks.
    pub fn array(self, pool: PoolId, base_offset: i32, seen: Option<usize>) -> Option<Attempt> {
        let (node, size) = (self.node, self.node.operand().size);
        (node.base().zip(node.index()))
            .filter(|(base, index)| base != index && self.inputs.options.has(Pass::Arrays))?;
        (!self.inputs.program.has_cells(pool)).then_some(())?;
        let scale = i64::from(node.instruction.memory_index_scale());
        let element_bytes = scale.max(1 << size.ilog2());
        let origin = i64::from(base_offset) + node.displacement();
        let seen = seen.or_else(|| {
            let mut accesses = self.inputs.program.fact(node.address())?.accesses();
            Some(accesses.find(|access| access.0 == pool)?.1[0].into())
        });
        let middle = seen.map_or(origin, |it| origin + (it as i64 - origin) / scale * scale);
        let element = |distance: i64| {
            let offset = usize::try_from(middle + distance * element_bytes).ok()?;
            let (shape, record_offset) = self.element_at(pool, offset).ok()?;
            Some((shape, record_offset as i64))
        };
        let (shape, record_offset) = element(0)?;
        let record_bytes: usize = shape.pieces.iter().map(Piece::stored).sum();
        let record_step = record_bytes * element_bytes as usize / size;
        let expected = |distance: i64| record_offset + distance * record_step as i64;
        let is_alike =
            |at: i64| element(at).is_some_and(|it| it.0 == shape && it.1 == expected(at));
        let reach = |way: i64| (1..).take_while(|steps| is_alike(steps * way)).count() as i64;
        let (below, above) = (reach(-1), reach(1));
        let first = middle - below * element_bytes;
        let first_index = (first - origin) / scale;
        let array = Array {
            pool,
            base_offset,
            offset: first as usize,
            first_index: first_index as i32,
            step_bits: (element_bytes / scale).ilog2(),
            count: (below + 1 + above) as i32,
            record_offset: expected(-below),
            record_step,
            shape,
        };
        (array.count > 1 && first_index.abs() < 1 << 16 && matches!(record_step, 1..=4 | 8))
            .then_some(Attempt::Array(array))
    }
}

fn greatest_divisor(a: usize, b: usize) -> usize {
    match b {
        0 => a,
        _ => greatest_divisor(b, a % b),
    }
}
