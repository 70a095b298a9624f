//! Emitted code's own loads and stores: where each goes, and what it may take or leave there.

use crate::decode::{Memory, RSP, Segment};
use crate::flaw::{Rule, Verdict, breach, require};
use crate::lanes;
use crate::machine::Machine;
use crate::original::Kind;
use crate::record::{Held, Position, code_form, takes};
use crate::shared::Shared;
use crate::step::{Lookup, Test};
use crate::value::{Byte, Form, Lane, Names, OPERAND, Side, Value, bytes_of, extend, number_in};
use analysis::layout::{Encoding, WINDOW_BITS};
use emitter::PoolId;

/// Where an operand of emitted code is.
pub enum Place {
    Shared(Shared),
    /// A record. It has no positions unless it is known to be the operand's.
    Record(PoolId, Vec<Position>),
    /// This many bytes above the stack pointer.
    Stack(i64),
    /// One of the region's tables, and the subscript.
    Table(u64, Form),
    /// The original instruction's own operand.
    Operand,
    /// The GOT, a cursor at this offset, and a group.
    Slot,
    Cursor(i64),
    Group,
}

/// The sum of an operand's registers, without its displacement.
fn sum(machine: &Machine, memory: &Memory) -> Value {
    let value = |reg| machine.state.regs[reg];
    match (memory.base.map(value), memory.index.map(value)) {
        (None, None) => bytes_of(0).into(),
        (Some(base), None) => base,
        (None, Some(index)) => index.times(memory.scale),
        (Some(base), _) if memory.base == memory.index => match (base.form, memory.scale) {
            (Form::Plain, 2) => base.with(Form::Tripled(0)),
            (Form::Element(shift), 2) => base.with(Form::Tripled(shift)),
            _ => base.times(memory.scale + 1),
        },
        (Some(base), Some(index)) => match base.form {
            Form::PoolBase(pool) => to_record(machine, index.times(memory.scale), pool),
            Form::Record {
                pool,
                plus_entry: false,
            } if index.form == Form::Entry && memory.scale == 1 => base.with(Form::Record {
                pool,
                plus_entry: true,
            }),
            _ => Value::default(),
        },
    }
}

/// `offset` plus the pool's `PoolBase`.
pub fn to_record(machine: &Machine, offset: Value, pool: PoolId) -> Value {
    let record_bytes = machine.layout(pool).ok().map(|it| it.record_bytes as i64);
    match offset.scaled() {
        Some((index, factor)) if index.pool == pool && Some(factor) == record_bytes => {
            offset.with(Form::Record {
                pool,
                plus_entry: false,
            })
        }
        _ => Value::default(),
    }
}

/// How far the original's operand is beyond `memory`, if both add up the same registers.
fn distance_to_operand(machine: &Machine, memory: &Memory) -> Option<i64> {
    let parts = |it: &Memory| (it.segment, it.base, it.index, it.scale);
    let operand = machine.original?.operand?;
    (parts(&operand) == parts(memory) && machine.state.has(memory.registers()))
        .then(|| operand.displacement.wrapping_sub(memory.displacement))
}

/// A record, or an index on its way to one, so many `bytes` further on.
fn stepped(machine: &Machine, value: Value, bytes: i64) -> Option<Value> {
    let (pool, step) = match value.form {
        Form::Record {
            pool,
            plus_entry: false,
        } => (pool, machine.layout(pool).ok()?.record_bytes as i64),
        _ => value
            .scaled()
            .filter(|it| it.0.null == Some(false))
            .map(|it| (it.0.pool, it.1))?,
    };
    let distance = (bytes % step == 0).then(|| bytes / step * machine.stride(pool))?;
    Some(Value::new(value.form, value.names.plus(distance)))
}

/// What `lea` makes of `memory`.
pub fn address(machine: &Machine, memory: &Memory) -> Value {
    let sum = sum(machine, memory);
    let mut value = match sum.number() {
        Some(number) => bytes_of(number.wrapping_add_signed(memory.displacement)).into(),
        None if sum.is_plain() => Value::new(Form::Plain, sum.names.plus(memory.displacement)),
        None if memory.displacement == 0 => sum,
        None => stepped(machine, sum, memory.displacement).unwrap_or_default(),
    };
    if let Some(distance) = distance_to_operand(machine, memory) {
        value.form = Form::Plain;
        value.names.set(OPERAND, Some(distance));
    }
    value
}

pub fn locate(machine: &Machine, memory: &Memory) -> Verdict<Place> {
    if let Some(shared) = Shared::at(memory, machine.subject) {
        return Ok(Place::Shared(shared));
    }
    let needs_snapshot = |place| {
        require(
            machine.may_fault,
            Rule::Snapshot,
            "an access that may fault has no snapshot",
        )?;
        Ok(place)
    };
    if distance_to_operand(machine, memory) == Some(0) {
        return needs_snapshot(Place::Operand);
    }
    require(
        memory.segment == Segment::Flat,
        Rule::Address,
        "it is not in the scratch area",
    )?;
    let value = |reg: Option<usize>| reg.map_or_else(Value::default, |it| machine.state.regs[it]);
    let (base, index, sum) = (
        value(memory.base),
        value(memory.index),
        sum(machine, memory),
    );
    match (sum.form, base.number()) {
        (Form::Record { pool, plus_entry }, _) => {
            let positions = positions(machine, &sum.names, plus_entry, memory.displacement)?;
            needs_snapshot(record(machine, pool, positions, memory)?)
        }
        _ if let Form::Record {
            pool,
            plus_entry: false,
        } = base.form =>
        {
            let positions = elements(machine, &base.names, &index, memory)?;
            needs_snapshot(record(machine, pool, positions, memory)?)
        }
        (Form::Cursors, _) => Ok(Place::Cursor(memory.displacement)),
        (Form::Group, _) => Ok(Place::Group),
        (Form::Plain, _) if memory.base == Some(RSP) => Ok(Place::Stack(memory.displacement)),
        (_, Some(table)) if memory.scale == 2 && memory.displacement == 0 => {
            Ok(Place::Table(table, index.form))
        }
        _ if memory
            .absolute()
            .is_some_and(|it| machine.subject.source.import(it).is_some()) =>
        {
            needs_snapshot(Place::Slot)
        }
        _ => {
            let how = format!("it goes through {:?} and {:?}", base.form, index.form);
            breach(Rule::Address, &how)
        }
    }
}

fn record(
    machine: &Machine,
    pool: PoolId,
    positions: Vec<Position>,
    memory: &Memory,
) -> Verdict<Place> {
    let record_bytes = machine.layout(pool)?.record_bytes as i64;
    let last = record_bytes - memory.size as i64;
    let is_inside = match &positions[..] {
        [] => (0..=last).contains(&memory.displacement),
        // It may be the record of a cell beside the one that has been tested.
        all => all
            .iter()
            .all(|it| it.record.rem_euclid(record_bytes) <= last),
    };
    require(is_inside, Rule::Address, "it reaches outside its record")?;
    Ok(Place::Record(pool, positions))
}

fn positions(
    machine: &Machine,
    names: &Names,
    plus_entry: bool,
    record: i64,
) -> Verdict<Vec<Position>> {
    if !plus_entry {
        let object = machine.operand_from(names);
        return Ok(Vec::from_iter(
            object.map(|object| Position { record, object }),
        ));
    }
    let Some(lookup) = machine.state.step.lookup.filter(|_| names.holds_operand) else {
        return breach(Rule::Address, "the table's entry is for another object");
    };
    let entries = (0..machine.stride(lookup.pool)).filter_map(|object| {
        let entry = machine
            .subject
            .number(lookup.table + 2 * object as u64, 2)? as i64;
        let record = record + entry;
        (lookup.least..lookup.end)
            .contains(&entry)
            .then_some(Position { record, object })
    });
    Ok(entries.collect())
}

/// The positions of an access whose index register picks one of several fields.
fn elements(
    machine: &Machine,
    names: &Names,
    element: &Value,
    memory: &Memory,
) -> Verdict<Vec<Position>> {
    let find = || {
        let (operand, known) = (machine.original?.operand?, machine.state.step.subscripts?);
        let (shift, factor) = match element.form {
            Form::Element(shift) => (shift, 1),
            Form::Tripled(shift) => (shift, 3),
            _ => element.is_plain().then_some((0, 1))?,
        };
        // What the register holds for the first element. One that has been rotated must be the one that was tested.
        let least = known.first - element.names.offset(operand.index?)?;
        (shift == known.shift && (least == 0 || shift == 0)).then_some(())?;
        let start = names.offset(operand.base?)? + operand.displacement;
        let position = |number| Position {
            record: memory.displacement + memory.scale * factor * (least + number),
            object: start + operand.scale * (known.first + (number << shift)),
        };
        Some((0..known.count).map(position).collect())
    };
    find().map_or_else(|| breach(Rule::Address, "its subscript is unchecked"), Ok)
}

/// Notes that the operand's record has been touched.
pub fn touch(machine: &mut Machine, pool: PoolId, positions: &[Position]) {
    if !positions.is_empty() {
        machine.state.step.object = Some((pool, positions.iter().map(|it| it.object).collect()));
    }
}

/// The value of `memory`, extended with zeros.
pub fn load(machine: &mut Machine, memory: &Memory) -> Verdict<Value> {
    let (place, size) = (locate(machine, memory)?, memory.size);
    let (state, unknown) = (&mut *machine.state, Value::default());
    Ok(match place {
        Place::Shared(Shared::Spill(reg)) if size == 8 => state.spills[reg],
        Place::Shared(Shared::Parked) if size == 8 => state.step.parked,
        Place::Shared(Shared::Flags) => Form::Flags(state.saved_flags).into(),
        Place::Shared(Shared::Cursors) => Form::Cursors.into(),
        Place::Shared(Shared::PoolBase(pool)) if size == 8 => Form::PoolBase(pool).into(),
        Place::Shared(Shared::Palette(palette)) => match memory.index.map(|it| state.regs[it]) {
            Some(code) if code.form == Form::Palette(palette) && size == 8 => {
                code.with(Form::Plain)
            }
            _ => return breach(Rule::Address, "its subscript is unchecked"),
        },
        Place::Shared(Shared::Buffer(at)) => match state.step.codes[at / 8] {
            Some((start, form)) if start == at => {
                Value::new(form, Names::of_word(Side::New, at as i8))
            }
            _ => {
                let byte = |distance| {
                    state
                        .step
                        .buffer
                        .get(at + distance)
                        .copied()
                        .unwrap_or_default()
                };
                extend(&std::array::from_fn::<_, 8, _>(byte), size, false).into()
            }
        },
        Place::Table(table, Form::Remainder(pool)) if size == 2 => {
            let (least, end) = (0, 1 << 16);
            state.step.lookup = Some(Lookup {
                table,
                pool,
                least,
                end,
            });
            Form::Entry.into()
        }
        Place::Table(table, Form::Case) if size == 2 => {
            state.step.switch.table = Some(table);
            Form::Row.into()
        }
        Place::Table(..) => return breach(Rule::Address, "its subscript is unchecked"),
        Place::Operand if size == 8 => Value::new(Form::Plain, Names::of_word(Side::Old, 0)),
        Place::Record(pool, positions) => {
            touch(machine, pool, &positions);
            let (layout, test) = (machine.layout(pool)?, machine.state.step.test);
            let at_each = positions.iter().map(|&position| {
                let near = |at: i64| i8::try_from(at).ok().filter(|at| at.unsigned_abs() < 80);
                let byte = |distance| match layout.held(position, distance) {
                    Held::Byte(at) => near(at).map_or(Byte::Unknown, |at| Byte::Of(Side::Old, at)),
                    _ => Byte::Unknown,
                };
                match layout.held(position, 0) {
                    _ if size == 4
                        && let Some((at, pool, first)) = layout.triple_in(position)
                        && let Some(at) = near(at) =>
                    {
                        let mut lanes = [Lane::Other; 4];
                        lanes[first..][..3].copy_from_slice(&[0, 1, 2].map(Lane::Code));
                        Value::new(Form::Lanes(pool, lanes), Names::of_word(Side::Old, at))
                    }
                    Held::Lane(at, pool, first)
                        if let Some((at, lanes)) = near(at).zip(lanes::part(first, size)) =>
                    {
                        Value::new(Form::Lanes(pool, lanes), Names::of_word(Side::Old, at))
                    }
                    Held::Code(at, Encoding::Hop { .. })
                        if near(at).map(Test::IsNullHop) != Some(test) =>
                    {
                        unknown
                    }
                    Held::Code(at, encoding)
                        if let Some(at) = near(at)
                            && code_form(encoding).1 == size =>
                    {
                        Value::new(code_form(encoding).0, Names::of_word(Side::Old, at))
                    }
                    _ => extend(&Vec::from_iter((0..size).map(byte)), size, false).into(),
                }
            });
            // A triple comes with a neighbour's byte, which need not be the same at each position.
            let join = |all: Value, it: Value| match (all.form, it.form) {
                (Form::Bytes(ours), Form::Bytes(theirs)) => {
                    std::array::from_fn(|at| ours[at].join(theirs[at])).into()
                }
                _ => all.join(&it),
            };
            at_each.reduce(join).unwrap_or(unknown)
        }
        _ => unknown,
    })
}

/// Stores the low bytes of `value`.
pub fn store(machine: &mut Machine, memory: &Memory, value: Value) -> Verdict {
    let (place, size) = (locate(machine, memory)?, memory.size);
    let (bytes, word) = (machine.bytes(&value), machine.word(&value));
    let is_operand = value.is_plain() && machine.operand_from(&value.names) == Some(0);
    let state = &mut *machine.state;
    match place {
        Place::Shared(Shared::Spill(reg)) if size == 8 => state.spills[reg] = value,
        Place::Shared(Shared::Parked) if size == 8 => state.step.parked = value,
        Place::Shared(Shared::Misfit) if size == 8 => state.step.misfit = bytes.into(),
        Place::Shared(Shared::Address) => state.step.is_slow = is_operand && size == 8,
        Place::Shared(Shared::ReturnedIndex) => state.has_told = value.number() != Some(0),
        Place::Shared(Shared::Flags) => {
            state.saved_flags = if let Form::Flags(flags) = value.form {
                flags
            } else {
                0
            };
        }
        Place::Shared(Shared::Buffer(at)) if at + size <= 64 => {
            state.step.buffer[at..][..size].copy_from_slice(&bytes[..size]);
            let is_code = word == Some((Side::New, at as i8)) && size == 8;
            state.step.codes[at / 8] = is_code.then_some((at, value.form));
        }
        Place::Stack(offset @ (0 | 4 | 8)) if size == 4 => {
            let is_ours =
                state.step.has_pushed || state.regs[RSP].names.offset(RSP) > Some(128 + offset);
            require(is_ours, Rule::Address, "it overwrites the program's stack")?;
            state.step.pushed = Default::default();
            state.step.frame[offset as usize / 4] = number_in(&bytes[..4]).map(|it| it as u32);
        }
        Place::Cursor(_) | Place::Group => {
            require(
                state.step.is_allocator,
                Rule::Order,
                "the allocator has not been checked",
            )?;
            state.step.has_stored = true;
        }
        Place::Record(pool, positions) => store_in_record(machine, pool, &positions, &value, size)?,
        _ => return breach(Rule::Address, "emitted code has no business storing there"),
    }
    Ok(())
}

fn store_in_record(
    machine: &mut Machine,
    pool: PoolId,
    positions: &[Position],
    value: &Value,
    size: usize,
) -> Verdict {
    let (original, layout) = (machine.current()?, machine.layout(pool)?);
    let is_operand = original.effects.stores && !positions.is_empty();
    require(
        is_operand,
        Rule::Address,
        "it stores to a record that is not the operand's",
    )?;
    touch(machine, pool, positions);
    if original.kind == Kind::Fill && value.number() == Some(0) {
        machine.state.step.has_stored = true;
        return Ok(());
    }
    require_checks(machine)?;
    let (bytes, mut on_all) = (machine.bytes(value), u64::MAX);
    let operand = 0..original.operand_size() as i64;
    for &position in positions {
        let mut stored = 0;
        if let Held::Lane(at, target, first) = layout.held(position, 0) {
            let is_whole = operand.contains(&at) && operand.contains(&(at + 7));
            let is_null = value.form == Form::Null
                || value.number() == Some(0) && original.kind == Kind::StoreNumber(0);
            let has_lanes = lanes::of(value).is_some_and(|(pool, lanes)| {
                pool == target
                    && (first..)
                        .zip(&lanes[..size.min(4)])
                        .all(|it| Lane::Code(it.0) == *it.1)
            });
            let is_new =
                value.number().is_some() || machine.word(value) == Some((Side::New, at as i8));
            require(
                is_whole && usize::from(first) + size <= 3 && is_new && (is_null || has_lanes),
                Rule::Value,
                "a field of 3 bytes gets something other than its index",
            )?;
            // Each byte of the code stands for some of the pointer's.
            let shares = [0x07, 0x38, 0xc0];
            stored = shares[first.into()..][..size].iter().sum::<u64>() << at;
        } else if let Held::Code(at, encoding) = layout.held(position, 0) {
            let is_whole = operand.contains(&at) && operand.contains(&(at + 7));
            let fits = match (value.number(), original.kind, encoding) {
                (Some(code), Kind::StoreNumber(it), Encoding::Window) => {
                    it == code && it >> WINDOW_BITS == 0
                }
                (Some(code), Kind::StoreNumber(it), _) => it == code && it == 0,
                _ => {
                    takes(encoding, value.form)
                        && machine.word(value) == Some((Side::New, at as i8))
                }
            };
            if !(is_whole && fits && size == code_form(encoding).1) {
                return breach(
                    Rule::Value,
                    &format!("a field of {encoding:?} gets {:?}", value.form),
                );
            }
            stored = 0xff << at;
        } else {
            for (distance, &byte) in bytes[..size].iter().enumerate() {
                match layout.held(position, distance) {
                    Held::Byte(at)
                        if operand.contains(&at) && byte == machine.new_byte(at as usize) =>
                    {
                        stored |= 1 << at;
                    }
                    _ => return breach(Rule::Value, "a record gets a byte that is not its own"),
                }
            }
        }
        on_all &= stored;
    }
    machine.state.step.has_stored = true;
    machine.state.step.stored |= on_all;
    Ok(())
}

/// Each new byte that the record has no room for must have been seen to be what the layout implies.
/// Returns the others, which have to be stored.
pub fn require_checks(machine: &Machine) -> Verdict<u64> {
    let Some((pool, offsets)) = &machine.state.step.object else {
        return breach(Rule::Value, "the operand's record has not been touched");
    };
    let (layout, mut to_store) = (machine.layout(*pool)?, 0);
    for at in 0..machine.current()?.operand_size().min(64) {
        for &offset in offsets.iter() {
            let Some(implied) = layout.implied(Side::New, offset, at)? else {
                to_store |= 1 << at;
                continue;
            };
            let fits = match (machine.new_byte(at), implied) {
                (new @ Byte::Number(_), Byte::Sign(_, of)) => {
                    new == machine.new_byte(of as usize).sign()
                }
                (new, _) => new == implied || machine.state.step.checked[at] == implied,
            };
            require(
                fits,
                Rule::Order,
                "a store comes before its value is seen to fit",
            )?;
        }
    }
    Ok(to_store)
}
