//! Finds an operand's record, by the chain of [`attempts`], and runs the instruction on it.
//!
//! An attempt that fails its test goes on to the next in the cold section, and the last one is
//! the original instruction.

mod attempts;
mod clearing;
mod generic;
mod operand;
mod shape;
mod slow;
mod strings;

use std::rc::Rc;

use dynasmrt::DynamicLabel;
use lifter::x86::{Reg, each, has};

use super::control;
use super::machine::{Machine, Path, Record};
use super::passes::prefetch;
use crate::declined::Declined;
use crate::descriptors::{ARENA_START, PoolId, SLOT_BITS};
use crate::options::Pass;
use crate::output::asm;
use crate::version::{Held, Holds};
use attempts::{Array, Attempt, SHAPE_SHIFT, Varying};
use clearing::Clearing;
use shape::{Access, Shape};
pub use strings::string;

/// The attempts from one position on.
#[derive(Clone)]
struct Chain(Rc<[Attempt]>, usize);

impl Chain {
    fn emit(self, m: &mut Machine) -> Path {
        m.unpin();
        let rest = Chain(Rc::clone(&self.0), self.1 + 1);
        match self.0.get(self.1) {
            None => {
                m.trail.has_missed |= self.1 > 0;
                control::original(m)
            }
            Some(&Attempt::Generic(why)) => generic::access(m, why),
            Some(&Attempt::Fixed(pool, offset)) => fixed(m, pool, offset, &rest),
            Some(Attempt::ByPool(cases)) => by_pool(m, cases, rest),
            Some(Attempt::Array(array)) => in_array(m, array, &rest),
            Some(Attempt::Varying(attempt)) => varying(m, attempt, &rest),
            Some(Attempt::Clear(clearings)) => clear_words(m, clearings, &rest),
        }
    }

    /// Where to go when a test fails in the present state.
    fn label(&self, m: &mut Machine) -> DynamicLabel {
        let chain = self.clone();
        m.cold(move |m| chain.emit(m))
    }
}

pub fn dispatch(m: &mut Machine) -> Path {
    m.give_back(m.node.effects.inputs());
    m.node.base().inspect(|&base| m.exclude_outlier(base));
    let (access, mut attempts) = (Access::of(m), Vec::new());
    if let Some(base) = m.node.base()
        && let Some((pool, base_offset)) = m.state.object_of(base)
    {
        let offset = distance(m).and_then(|it| usize::try_from(i64::from(base_offset) + it).ok());
        if let Some(offset) = offset.filter(|it| it + m.node.operand().size <= m.stride(pool)) {
            return through(m, base, pool, offset);
        }
        let held = m.state.record_of(base).zip(distance(m));
        let neighbour =
            held.and_then(|((_, held), distance)| held.cell_at(distance, m.stride(pool)));
        if let Some((cells, offset)) =
            neighbour.filter(|it| it.1 + m.node.operand().size <= m.stride(pool))
        {
            let bytes = cells * m.inputs.layout(pool).record_bytes() as i64;
            return in_object(m, pool, offset, |m| m.held_record(base).plus(bytes));
        }
        attempts.extend(access.array(pool, base_offset, None));
    }
    if m.node.touches {
        access.plan(&mut attempts);
    }
    Chain(attempts.into(), 0).emit(m)
}

/// All versions of an instruction share this, in the original program's state, so that it adds few versions ahead.
pub fn exception(m: &mut Machine) -> Path {
    m.unpin();
    m.settle();
    if let Some(&shared) = m.exceptions.get(&m.node.id) {
        asm!(m.out; jmp =>shared);
        return Path::Ended;
    }
    let shared = m.out.label();
    m.out.dynamic_label(shared);
    m.exceptions.insert(m.node.id, shared);
    generic::access(m, Declined::Exception)
}

/// How far the operand is from its base, if that is known.
fn distance(m: &Machine) -> Option<i64> {
    let scale = i64::from(m.node.instruction.memory_index_scale());
    let index = match (m.node.index(), m.state.constant) {
        (None, _) => 0,
        (Some(index), Some((reg, value))) if index == reg => value.into(),
        _ => return None,
    };
    Some(m.node.displacement() + scale * index)
}

/// An access through a pointer that has been tested already, or is an index.
fn through(m: &mut Machine, base: Reg, pool: PoolId, offset: usize) -> Path {
    // Where the base is a value too, it may be about to stop being an index.
    in_object(m, pool, offset, |m| match has(m.node.effects.reads, base) {
        true => m.held_record(base),
        false => m.record(base),
    })
}

/// An access at a known `offset` in an object, whose record `find` gives.
fn in_object(
    m: &mut Machine,
    pool: PoolId,
    offset: usize,
    find: impl FnOnce(&mut Machine) -> Record,
) -> Path {
    let (shape, record_offset) = match Access::of(m).shape_at(pool, offset) {
        Ok(found) => found,
        Err(why) => return generic::access(m, why),
    };
    let record = find(m);
    prefetch::after_access(m, pool, offset, record);
    operand::run(m, &shape, record.plus(record_offset as i64))
}

/// Remembers that `base` has been tested, so that its other accesses need not be.
fn remember(m: &mut Machine, holder: Reg, base: Reg, pool: PoolId, offset: i64, relative: bool) {
    if m.has(Pass::MergeTests)
        && m.state.record_of(base).is_none()
        && let Ok(offset) = i16::try_from(offset)
    {
        let held = Held {
            steps: m.inputs.program.has_cells(pool),
            ..Held::new(base, pool, offset, relative)
        };
        m.state.set(holder, Holds::Record(held));
    }
}

fn fixed(m: &mut Machine, pool: PoolId, offset: usize, rest: &Chain) -> Path {
    let (node, effects) = (m.node, &m.node.effects);
    m.restore(effects.address);
    m.free_flags();
    let holder = m.record_holder(effects.address);
    let otherwise = rest.label(m);
    m.effective_address(holder, -(offset as i64));
    m.test_index(holder, pool, otherwise);
    let base = node.base().filter(|_| node.index().is_none());
    let base_offset = offset as i64 - node.displacement();
    // An index can cross a call to a clone, where a record would have to be found again.
    let passed = m.after().passed & !(effects.reads | effects.writes);
    if let Some(base) = base.filter(|&it| has(passed, it) && base_offset == 0)
        && m.has(Pass::Indices)
    {
        asm!(m.out; mov Rd(base), Rd(holder));
        // It may have been known as the end of the object before, whose record is another.
        m.state.keep_records(!(1 << base));
        m.state.set_index(base, pool, false);
        m.state.non_null |= 1 << base;
        m.unpin();
        return through(m, base, pool, offset);
    }
    in_object(m, pool, offset, |m| {
        let record = m.locate(holder, holder, pool);
        base.inspect(|&base| remember(m, holder, base, pool, base_offset, record.is_indexed()));
        record
    })
}

/// One of these branches may be mispredicted, where a chain of whole tests would make each wait for the last.
fn by_pool(m: &mut Machine, cases: &[(PoolId, Rc<[Attempt]>)], rest: Chain) -> Path {
    m.restore(m.node.effects.address);
    m.free_flags();
    let overwritten =
        each(m.node.effects.writes & !m.node.before.regs).find(|&it| m.state.is_plain(it));
    let slot = overwritten.unwrap_or_else(|| m.temporary());
    m.effective_address(slot, 0);
    asm!(m.out; shr Rq(slot), SLOT_BITS as i8);
    for (pool, attempts) in cases {
        let chain = Chain(Rc::clone(attempts), 0);
        let (number, case) = (
            (ARENA_START >> SLOT_BITS) as i32 + i32::from(*pool),
            m.later(move |m| chain.emit(m)),
        );
        asm!(m.out; cmp Rd(slot), number; je =>case);
    }
    rest.emit(m)
}

fn clear_words(m: &mut Machine, clearings: &[Clearing], rest: &Chain) -> Path {
    m.restore(m.node.effects.address);
    m.free_flags();
    let regs @ [record, ..] = [(); 3].map(|()| m.temporary());
    let otherwise = rest.label(m);
    m.effective_address(record, -(clearings[0].offset as i64));
    m.test_object(record, clearings[0].pool, otherwise);
    let slow = Chain(Rc::new([Attempt::Generic(Declined::NotClearing)]), 0).label(m);
    clearing::masked(m, clearings, regs, slow)
}

fn in_array(m: &mut Machine, array: &Array, rest: &Chain) -> Path {
    let (base, index) = (m.node.base().zip(m.node.index())).expect("an array needs both");
    m.restore(1 << index);
    m.free_flags();
    let holder = if m.state.object_of(base) == Some((array.pool, array.base_offset)) {
        m.record_register(base)
    } else {
        m.restore(1 << base);
        let (holder, otherwise) = (m.lasting_register(), rest.label(m));
        m.out.add_constant(holder, base, -array.base_offset);
        m.test_object(holder, array.pool, otherwise);
        remember(m, holder, base, array.pool, array.base_offset.into(), false);
        holder
    };
    let element = match (array.first_index, array.step_bits) {
        (0, 0) => index,
        _ => m.temporary(),
    };
    m.out.add_constant(element, index, -array.first_index);
    if array.step_bits > 0 {
        asm!(m.out; ror Rq(element), array.step_bits as i8);
    }
    let otherwise = rest.label(m);
    asm!(m.out; cmp Rq(element), array.count; jae =>otherwise);
    let links = prefetch::walked_links(&m.inputs, m.node, array.pool, array.offset);
    if !links.is_empty() {
        let spare = m.temporary();
        prefetch::array(m, &links, [holder, element, spare], 0);
        m.release(spare);
    }
    // Where the index itself will do, only the test waits for the element's number.
    let (picker, skipped) = match array.step_bits {
        0 => (
            index,
            i64::from(array.first_index) * array.record_step as i64,
        ),
        _ => (element, 0),
    };
    let record = if array.record_step == 3 {
        let tripled = if element == index {
            m.temporary()
        } else {
            element
        };
        m.multiply(tripled, picker, 3);
        Record::at(holder).picking(tripled, 1)
    } else {
        Record::at(holder).picking(picker, array.record_step)
    };
    operand::run(m, &array.shape, record.plus(array.record_offset - skipped))
}

fn varying(m: &mut Machine, attempt: &Varying, rest: &Chain) -> Path {
    m.restore(m.node.effects.address);
    m.free_flags();
    let regs @ [entry, holder, spare] = [(); 3].map(|()| m.temporary());
    let mut otherwise = rest.label(m);
    m.effective_address(entry, 0);
    m.test_interior(regs, attempt.pool, otherwise);
    let table = m.out.table(attempt.table.clone());
    asm!(m.out; lea Rq(spare), [=>table]);
    (m.out).load(entry, Record::at(spare).indexed(entry, 2).operand(0), 2);
    if let Some(first) = attempt.links.first() {
        let first = attempt.table[first.offset].into();
        prefetch::array(m, &attempt.links, [holder, entry, spare], first);
    }
    let case = move |m: &mut Machine, number: usize, shape: &Shape, otherwise: DynamicLabel| {
        asm!(m.out; cmp Rd(entry), (number as i32 + 1) << SHAPE_SHIFT; jae =>otherwise);
        m.release(spare);
        let tag = (number as i64) << SHAPE_SHIFT;
        operand::run(m, shape, Record::at(holder).picking(entry, 1).plus(-tag))
    };
    for (number, shape) in attempt.shapes.iter().cloned().enumerate().skip(1).rev() {
        otherwise = m.cold(move |m| case(m, number, &shape, otherwise));
    }
    case(m, 0, &attempt.shapes[0], otherwise)
}
