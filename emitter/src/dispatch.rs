//! Chooses how an access finds its record: a chain of attempts, cheapest first.
//!
//! An attempt that fails its test goes on to the next in the cold section, and the last one is
//! the original instruction.

use std::rc::Rc;

use analysis::layout::Field;
use dynasmrt::DynamicLabel;
use iced_x86::{Code, Instruction, MemoryOperand, Register};

use crate::access::Shape;
use crate::clearing::{Clearing, is_byte_masked_store};
use crate::effects::{Reg, number, sized};
use crate::fact::Target;
use crate::guard::Record;
use crate::registers::Lifetime;
use crate::versions::{Emitter, Path, asm};
use crate::{Pass, PoolId};

/// An instruction that sees more pools than this belongs to a routine like `memcpy`.
const MAX_POOLS_INLINE: usize = 6;
/// Up to this many offsets in a pool get a test each.
const MAX_FIXED_OFFSETS: usize = 2;
const MAX_SHAPES: usize = 8;
/// An offset table's entry is a shape's number above this many bits of record offset.
const SHAPE_SHIFT: u32 = 12;

enum Attempt {
    /// The operand is at one offset in an object.
    Fixed {
        pool: PoolId,
        offset: usize,
    },
    Array(Array),
    /// The operand is anywhere in an object, and a table gives the shape at each offset.
    Varying {
        pool: PoolId,
        shapes: Vec<Shape>,
        table: Vec<u16>,
        /// The array of links that a loop goes through with it, if any.
        links: Vec<Field>,
    },
    /// A masked store clears some words from one offset.
    Clear(Vec<Clearing>),
    /// The operand is in any hidden pool, and the runtime does the work.
    Slow,
}

/// The operand's index register picks one of `count` like fields.
struct Array {
    pool: PoolId,
    base_offset: i32,
    /// Where the first element is in an object, and the index that picks it.
    offset: usize,
    first_index: i32,
    /// An element is `1 << step_bits` steps of the index register.
    step_bits: u32,
    count: i32,
    shape: Shape,
    record_offset: usize,
    record_step: u32,
}

/// The attempts that remain.
#[derive(Clone)]
struct Chain {
    attempts: Rc<[Attempt]>,
    position: usize,
}

impl Emitter<'_> {
    pub fn dispatch(&mut self) -> Path {
        let node = self.node();
        self.give_back(node.effects.reads | node.effects.address);
        self.base().inspect(|&base| self.exclude_outlier(base));
        let mut attempts = Vec::new();
        if let Some((pool, base_offset)) = self.base().and_then(|base| self.state.object_of(base)) {
            let offset = self.distance().map(|it| i64::from(base_offset) + it);
            if let Some(offset) = offset.and_then(|offset| self.inside(pool, offset)) {
                return self.known_access(pool, offset);
            }
            attempts.extend(self.array(pool, base_offset, None).map(Attempt::Array));
        }
        if node.touches {
            self.plan_attempts(&mut attempts);
        }
        self.attempt(Chain {
            attempts: attempts.into(),
            position: 0,
        })
    }

    fn base(&self) -> Option<Reg> {
        number(self.node().instruction.memory_base())
    }

    fn index(&self) -> Option<Reg> {
        number(self.node().instruction.memory_index())
    }

    fn displacement(&self) -> i64 {
        self.node().instruction.memory_displacement64() as i64
    }

    /// How far the operand is from its base, if that is known.
    fn distance(&self) -> Option<i64> {
        let scale = i64::from(self.node().instruction.memory_index_scale());
        let index = match (self.index(), self.state.constant) {
            (None, _) => 0,
            (Some(index), Some((reg, value))) if index == reg => value.into(),
            _ => return None,
        };
        Some(self.displacement() + scale * index)
    }

    /// `offset`, if an operand there ends inside the object.
    fn inside(&self, pool: PoolId, offset: i64) -> Option<usize> {
        usize::try_from(offset)
            .ok()
            .filter(|offset| offset + self.operand().size <= self.program.stride(pool))
    }

    fn plan_attempts(&mut self, attempts: &mut Vec<Attempt>) {
        let program = self.program;
        let fact = program
            .fact(self.node().address())
            .expect("only a fact makes an instruction touch a pool");
        let targets: Vec<_> = fact
            .targets
            .iter()
            .filter(|target| program.compressed(target.pool).is_some())
            .collect();
        let must_be_inline = self.is_atomic();
        let mut covered = must_be_inline || targets.len() <= MAX_POOLS_INLINE;
        for target in &targets[..if covered {
            targets.len()
        } else {
            MAX_POOLS_INLINE
        }] {
            covered &= self.plan_target(target, attempts);
        }
        if !covered && !must_be_inline {
            attempts.push(Attempt::Slow);
        }
    }

    /// Says whether the attempts cover every offset that was seen.
    fn plan_target(&mut self, target: &Target, attempts: &mut Vec<Attempt>) -> bool {
        let pool = target.pool;
        let seen = target.offsets.iter().map(|&offset| usize::from(offset));
        if is_byte_masked_store(&self.node().instruction) {
            let clearings: Vec<_> = (seen.take(MAX_FIXED_OFFSETS))
                .map(|offset| self.masked_clearings(pool, offset))
                .filter(|clearings| !clearings.is_empty())
                .collect();
            let covered = clearings.len() == target.offsets.len();
            attempts.extend(clearings.into_iter().map(Attempt::Clear));
            return covered;
        }
        let offsets: Vec<usize> = seen
            .filter(|&offset| {
                self.shape_at(pool, offset)
                    .is_some_and(|(shape, _)| !shape.is_slow())
            })
            .collect();
        let mut covered = offsets.len() == target.offsets.len();
        if let Some(&first) = offsets.first()
            && !attempts
                .iter()
                .any(|attempt| matches!(attempt, Attempt::Array(array) if array.pool == pool))
        {
            attempts.extend(
                self.array(pool, target.extent, Some(first))
                    .map(Attempt::Array),
            );
        }
        if offsets.len() <= MAX_FIXED_OFFSETS {
            attempts.extend(
                offsets
                    .into_iter()
                    .map(|offset| Attempt::Fixed { pool, offset }),
            );
            return covered;
        }
        // Offsets that were seen a step apart foretell the others at that step.
        let step = offsets.iter().fold(0, |step, offset| {
            greatest_divisor(step, offset.abs_diff(offsets[0]))
        });
        let stride = self.program.stride(pool);
        let (mut shapes, mut table) = (Vec::new(), vec![u16::MAX; stride]);
        for offset in offsets
            .iter()
            .copied()
            .chain((offsets[0] % step..stride).step_by(step))
        {
            let Some((shape, record_offset)) = self
                .element_at(pool, offset)
                .filter(|(shape, _)| !shape.is_slow())
            else {
                continue;
            };
            let number = shapes
                .iter()
                .position(|known| *known == shape)
                .unwrap_or(shapes.len());
            if number == shapes.len() && number < MAX_SHAPES {
                shapes.push(shape);
            }
            if number < MAX_SHAPES {
                table[offset] = (number << SHAPE_SHIFT | record_offset) as u16;
            }
        }
        covered &= offsets.iter().all(|&offset| table[offset] != u16::MAX);
        attempts.push(Attempt::Varying {
            pool,
            shapes,
            table,
            links: self.walked_links(pool, offsets[0]),
        });
        covered
    }

    /// The run of like fields around `seen`, or around the element that index 0 picks.
    fn array(&mut self, pool: PoolId, base_offset: i32, seen: Option<usize>) -> Option<Array> {
        self.base()
            .zip(self.index())
            .filter(|(base, index)| base != index && self.options.has(Pass::Arrays))?;
        let scale = i64::from(self.node().instruction.memory_index_scale());
        let element_bytes = scale.max(1 << self.operand().size.ilog2());
        let origin = i64::from(base_offset) + self.displacement();
        let fact = self.program.fact(self.node().address());
        let seen = seen.or_else(|| {
            fact?
                .accesses()
                .find(|access| access.0 == pool)
                .map(|access| access.1[0].into())
        });
        let middle = seen.map_or(origin, |seen| {
            origin + (seen as i64 - origin) / scale * scale
        });
        let mut element = |distance: i64| {
            self.element_at(
                pool,
                usize::try_from(middle + distance * element_bytes).ok()?,
            )
        };
        let (shape, record_offset) = element(0).filter(|(shape, _)| !shape.is_slow())?;
        let record_step = shape.record_bytes() * element_bytes as usize / shape.size().max(1);
        let mut reach = |direction: i64| {
            let expected = |distance: i64| {
                usize::try_from(record_offset as i64 + distance * record_step as i64).ok()
            };
            let alike = |&distance: &i64| {
                element(distance)
                    .is_some_and(|found| found.0 == shape && Some(found.1) == expected(distance))
            };
            (1..)
                .map(|steps| steps * direction)
                .take_while(alike)
                .count() as i64
        };
        let (below, above) = (reach(-1), reach(1));
        let array = Array {
            pool,
            base_offset,
            offset: (middle - below * element_bytes) as usize,
            first_index: i32::try_from((middle - below * element_bytes - origin) / scale)
                .ok()
                .filter(|first| first.unsigned_abs() < 1 << 16)?,
            step_bits: (element_bytes / scale).ilog2(),
            count: (below + 1 + above) as i32,
            record_offset: record_offset - below as usize * record_step,
            record_step: record_step as u32,
            shape,
        };
        (array.count > 1 && matches!(record_step, 1 | 2 | 4 | 8)).then_some(array)
    }

    /// An access through a pointer that has been tested already, or is an index.
    fn known_access(&mut self, pool: PoolId, offset: usize) -> Path {
        let base = self.base().expect("a known access has a base");
        let (shape, record_offset) = self
            .shape_at(pool, offset)
            .expect("the operand is inside the object");
        if shape.is_slow() {
            return self.slow_access();
        }
        // Where the base is a value too, it may be about to stop being an index.
        let record = if self.node().effects.reads & (1 << base) != 0 {
            self.held_record(base)
        } else {
            self.record(base)
        };
        self.prefetch_links(pool, offset, record);
        self.access(
            &shape,
            Record {
                displacement: record_offset as i64,
                ..record
            },
        )
    }

    fn attempt(&mut self, chain: Chain) -> Path {
        self.pinned = self.node().effects.uses();
        let attempts = Rc::clone(&chain.attempts);
        let rest = Chain {
            position: chain.position + 1,
            ..chain
        };
        match attempts.get(chain.position) {
            None => self.original(),
            Some(Attempt::Slow) => self.slow_access(),
            Some(&Attempt::Fixed { pool, offset }) => self.fixed(pool, offset, rest),
            Some(Attempt::Array(array)) => self.in_array(array, rest),
            Some(Attempt::Varying {
                pool,
                shapes,
                table,
                links,
            }) => self.varying(*pool, shapes, table, links, rest),
            Some(Attempt::Clear(clearings)) => self.clear_words(clearings, rest),
        }
    }

    /// Where to go when a test fails in the present state.
    fn otherwise(&mut self, rest: &Chain) -> DynamicLabel {
        let rest = rest.clone();
        self.cold(move |emitter| emitter.attempt(rest))
    }

    /// Remembers that `base` has been tested, so that its other accesses need not be.
    fn remember(&mut self, holder: Reg, base: Reg, pool: PoolId, offset: i64, relative: bool) {
        if self.options.has(Pass::MergeTests)
            && self.state.record_of(base).is_none()
            && let Ok(offset) = i16::try_from(offset)
        {
            self.state.set_record(holder, base, pool, offset, relative);
        }
    }

    fn fixed(&mut self, pool: PoolId, offset: usize, rest: Chain) -> Path {
        self.restore(self.node().effects.address);
        self.free_flags();
        let holder = self.record_holder(self.node().effects.address);
        let otherwise = self.otherwise(&rest);
        self.effective_address(holder, -(offset as i64));
        self.test_index(holder, pool, otherwise);
        // An index can cross a call to a clone, where a record would have to be found again.
        if let Some(base) = self.base().filter(|&base| self.is_passed(base))
            && self.distance() == Some(offset as i64)
        {
            asm!(self; mov Rd(base), Rd(holder));
            self.state.set_index(base, pool, false);
            self.state.non_null |= 1 << base;
            self.pinned = self.node().effects.uses();
            return self.known_access(pool, offset);
        }
        let record = self.locate(holder, holder, pool);
        if let (Some(base), None) = (self.base(), self.index()) {
            self.remember(
                holder,
                base,
                pool,
                offset as i64 - self.displacement(),
                record.index.is_some(),
            );
        }
        let (shape, record_offset) = self
            .shape_at(pool, offset)
            .expect("planned offsets are inside the object");
        self.prefetch_links(pool, offset, record);
        self.access(
            &shape,
            Record {
                displacement: record_offset as i64,
                ..record
            },
        )
    }

    /// Whether a clone will want the pointer in `reg`, which the current instruction only follows.
    fn is_passed(&self, reg: Reg) -> bool {
        let (node, effects) = (self.node(), &self.node().effects);
        let passed = node
            .next
            .map_or(0, |next| self.flow.nodes[next].before.passed);
        passed & !(effects.reads | effects.writes) & (1 << reg) != 0
            && self.index().is_none()
            && self.options.has(Pass::Indices)
    }

    fn clear_words(&mut self, clearings: &[Clearing], rest: Chain) -> Path {
        self.restore(self.node().effects.address);
        self.free_flags();
        let regs @ [record, ..] = [(); 3].map(|()| self.temporary());
        let otherwise = self.otherwise(&rest);
        self.effective_address(record, -(clearings[0].offset as i64));
        self.test_object(record, clearings[0].pool, otherwise);
        let slow = self.cold(|emitter| {
            emitter.pinned = emitter.node().effects.uses();
            emitter.slow_access()
        });
        self.masked_clear(clearings, regs, slow)
    }

    fn in_array(&mut self, array: &Array, rest: Chain) -> Path {
        let (base, index) = self
            .base()
            .zip(self.index())
            .expect("an array access has a base and an index");
        self.restore(1 << index);
        self.free_flags();
        let holder = if self.state.object_of(base) == Some((array.pool, array.base_offset)) {
            self.record_register(base)
        } else {
            self.restore(1 << base);
            let holder = self.take_register(Lifetime::Lasting);
            let otherwise = self.otherwise(&rest);
            self.add_constant(holder, base, -array.base_offset);
            self.test_object(holder, array.pool, otherwise);
            self.remember(holder, base, array.pool, array.base_offset.into(), false);
            holder
        };
        let element = if (array.first_index, array.step_bits) == (0, 0) {
            index
        } else {
            self.temporary()
        };
        self.add_constant(element, index, -array.first_index);
        if array.step_bits > 0 {
            asm!(self; ror Rq(element), array.step_bits as i8);
        }
        let otherwise = self.otherwise(&rest);
        asm!(self; cmp Rq(element), array.count; jae =>otherwise);
        let links = self.walked_links(array.pool, array.offset);
        if !links.is_empty() {
            let spare = self.temporary();
            self.prefetch_array(&links, Record::at(holder), [element, spare], 0);
            self.release(spare);
        }
        let record = Record {
            base: holder,
            index: Some((element, array.record_step)),
            displacement: array.record_offset as i64,
        };
        self.access(&array.shape, record)
    }

    fn varying(
        &mut self,
        pool: PoolId,
        shapes: &[Shape],
        table: &[u16],
        links: &[Field],
        rest: Chain,
    ) -> Path {
        self.restore(self.node().effects.address);
        self.free_flags();
        let regs @ [entry, holder, spare] = [(); 3].map(|()| self.temporary());
        let mut otherwise = self.otherwise(&rest);
        self.effective_address(entry, 0);
        self.test_interior(regs, pool, otherwise);
        let label = self.label();
        self.tables.push((label, table.to_vec()));
        asm!(self; lea Rq(spare), [=>label]);
        let lookup = MemoryOperand::new(
            sized(spare, 8),
            sized(entry, 8),
            2,
            0,
            0,
            false,
            Register::None,
        );
        self.encode(Instruction::with2(
            Code::Movzx_r32_rm16,
            sized(entry, 4),
            lookup,
        ));
        if let Some(first) = links.first() {
            let (position, first) = (entry, table[first.start()].into());
            self.prefetch_array(links, Record::at(holder), [position, spare], first);
        }
        asm!(self; add Rq(holder), Rq(entry));
        let case =
            move |emitter: &mut Self, number: usize, shape: &Shape, otherwise: DynamicLabel| {
                asm!(emitter; cmp Rd(entry), (number as i32 + 1) << SHAPE_SHIFT; jae =>otherwise);
                emitter.release(entry);
                emitter.release(spare);
                emitter.access(
                    shape,
                    Record {
                        displacement: -((number as i64) << SHAPE_SHIFT),
                        ..Record::at(holder)
                    },
                )
            };
        for (number, shape) in shapes.iter().cloned().enumerate().skip(1).rev() {
            otherwise = self.cold(move |emitter| case(emitter, number, &shape, otherwise));
        }
        case(self, 0, &shapes[0], otherwise)
    }
}

fn greatest_divisor(a: usize, b: usize) -> usize {
    if b == 0 {
        a
    } else {
        greatest_divisor(b, a % b)
    }
}
