//! Emitted code's own instructions, as changes to what its registers hold.
//!
//! Each rule is a fact about the machine, such as that an index times its pool's stride, plus that
//! pool's base, is an address. What no rule explains becomes unknown, and is a flaw only if it is used.

use crate::decode::Operand::{self, Gpr, Immediate, Memory, Other};
use crate::decode::{Instruction, RAX, RDI, Reg};
use crate::effects::{ALL_FLAGS, OF};
use crate::flaw::{Rule, Verdict, breach, require};
use crate::hops;
use crate::lanes;
use crate::machine::Machine;
use crate::memory::{self, Place};
use crate::original::Kind;
use crate::perform;
use crate::record::Layout;
use crate::shared::Shared;
use crate::step::Test;
use crate::value::{Byte, Form, Index, Names, Side, Stage, Value, ZERO, bytes_of, extend};
use analysis::layout::WINDOW_BITS;
use emitter::descriptors::{ARENA_START, Cursor, OUTLIER_BIT, SLOT_BITS, TABLE_ADDRESS};
use std::mem::offset_of;

pub fn execute(machine: &mut Machine, instruction: &Instruction) -> Verdict {
    match (instruction.name, &instruction.operands[..]) {
        ("nop" | "prefetcht0", _) => {}
        ("mov" | "movabs" | "movzx", &[Gpr(to, size @ 4..), from]) => {
            let value = read(machine, from)?;
            machine.state.set(to, truncated(machine, value, size));
        }
        ("movsx" | "movsxd", &[Gpr(to, size @ 4..), from]) => {
            let value = read(machine, from)?;
            let value = extend(&machine.bytes(&value), from.size(), true).into();
            machine.state.set(to, truncated(machine, value, size));
        }
        ("mov", &[Memory(to), from]) => {
            let value = read(machine, from)?;
            let is_group = matches!(memory::locate(machine, &to)?, Place::Group);
            memory::store(machine, &to, value)?;
            if is_group {
                perform::free(machine)?;
            }
        }
        ("lea", &[Gpr(to, size @ 4..), Memory(sum)]) => {
            let value =
                hops::landing(machine, &sum).unwrap_or_else(|| memory::address(machine, &sum));
            machine.state.set(to, truncated(machine, value, size));
        }
        ("cmove", &[Gpr(to, 8), Memory(from)]) => {
            let value = machine.state.regs[to];
            let from_zero = Shared::at(&from, machine.subject) == Some(Shared::Zero);
            let form = match (value.form, machine.state.step.test) {
                (Form::PlainOrBase(pool), test) if from_zero && test == Test::IsBase(to, pool) => {
                    Form::Plain
                }
                // Its index was known not to be null, which the emitter need not have noticed.
                (Form::Plain, Test::IsBase(reg, _)) if from_zero && reg == to => Form::Plain,
                _ => Form::Unknown,
            };
            machine.state.set(to, value.with(form));
        }
        ("cmovb", &[Gpr(to, 8), Memory(from)])
            if Shared::at(&from, machine.subject) == Some(Shared::Zero) =>
        {
            let value = hops::cleared_if_below(machine, to);
            machine.state.set(to, value);
        }
        ("cmp" | "test", &[first, second]) => {
            let test = comparison(machine, instruction.name == "cmp", first, second)?;
            machine.state.take_flags(test);
        }
        ("imul", &[Gpr(to, 8), Gpr(from, 8), Immediate(factor)]) => {
            machine.state.regs[to] = machine.state.regs[from].times(factor);
            if let Form::Dividing {
                pool,
                stage: Stage::Count,
                ..
            } = machine.state.regs[from].form
                && factor == machine.stride(pool)
            {
                machine.state.regs[to] = machine.state.regs[from].with(Form::Rounded(pool));
            }
            machine.state.take_flags(Test::None);
        }
        ("imul", &[Gpr(to, 4), Gpr(from, 4), Immediate(inverse)]) => {
            let value = machine.state.regs[from];
            let undone = (value.scaled()).filter(|it| it.1.wrapping_mul(inverse) as u32 == 1);
            machine.state.regs[to] =
                undone.map_or_else(Value::default, |it| value.with(Form::Scaled(it.0, 1)));
            machine.state.take_flags(Test::None);
        }
        ("bswap", &[Gpr(to, 4)]) => {
            let value = lanes::shuffled(machine, machine.state.regs[to], lanes::SWAPPED);
            machine.state.set(to, value);
        }
        ("mov", &[Gpr(to, 1), Immediate(0)]) => {
            // It leaves the upper half, so that must be zeros.
            let value = machine.state.regs[to];
            let is_short = lanes::of(&value).is_some() || machine.bytes(&value)[4..] == [ZERO; 4];
            let cleared = lanes::shuffled(machine, value, lanes::WITHOUT_LOWEST);
            machine
                .state
                .set(to, if is_short { cleared } else { Value::default() });
        }
        ("add", &[Gpr(RAX, 1), Immediate(127)]) => {
            // It overflows exactly if `seto` gave 1, and leaves `ah` for `sahf`.
            let saved = saved_in_rax(machine);
            machine.state.regs[RAX] = Form::Flags(saved & !OF).into();
            machine.state.take_flags(Test::None);
            machine.state.flags = saved & OF;
        }
        ("sahf", _) => {
            machine.state.flags = machine.state.flags & OF | saved_in_rax(machine) & !OF;
            machine.state.step.test = Test::None;
        }
        ("lahf", _) => machine
            .state
            .set(RAX, Form::Flags(machine.state.flags & !OF).into()),
        ("seto", &[Gpr(RAX, 1)]) => {
            let saved = saved_in_rax(machine) & !OF | machine.state.flags & OF;
            machine
                .state
                .set(RAX, Form::Flags(saved & ALL_FLAGS).into());
        }
        ("scasb", _) => {
            let reads_zero = machine.state.regs[RDI].number() == Some(TABLE_ADDRESS as u64);
            require(reads_zero, Rule::Address, "it scans the program's memory")?;
            machine.state.regs[RDI] = Value::default();
            machine.state.take_flags(Test::None);
        }
        ("inc", &[Gpr(to, size @ 4..)]) => update(machine, "add", to, size, Immediate(1))?,
        (
            name @ ("add" | "adc" | "sub" | "imul" | "and" | "or" | "xor" | "shl" | "shr" | "ror"
            | "bts" | "btr" | "tzcnt"),
            &[Gpr(to, size @ 4..), from],
        ) => update(machine, name, to, size, from)?,
        _ => return vector(machine, instruction),
    }
    Ok(())
}

fn saved_in_rax(machine: &Machine) -> u8 {
    match machine.state.regs[RAX].form {
        Form::Flags(flags) => flags,
        _ => 0,
    }
}

/// The operand's value, extended with zeros.
fn read(machine: &mut Machine, operand: Operand) -> Verdict<Value> {
    Ok(match operand {
        Gpr(reg, size) => truncated(machine, machine.state.regs[reg], size),
        Immediate(number) => bytes_of(number as u64).into(),
        Memory(from) => memory::load(machine, &from)?,
        _ => Value::default(),
    })
}

fn truncated(machine: &Machine, value: Value, size: usize) -> Value {
    match value.form {
        _ if size == 8 => value,
        Form::Index(index) if usize::from(index.bytes) <= size => value,
        Form::Null | Form::Palette(_) | Form::Hop(_) => value,
        _ if lanes::of(&value).is_some() => lanes::shuffled(machine, value, lanes::lowest(size)),
        Form::Window | Form::Outlier | Form::Flags(_) | Form::Entry | Form::Row if size == 4 => {
            value
        }
        _ => extend(&machine.bytes(&value), size, false).into(),
    }
}

/// An instruction that changes `to`, and the flags.
fn update(machine: &mut Machine, name: &str, to: Reg, size: usize, from: Operand) -> Verdict {
    let (mut test, value) = (Test::None, machine.state.regs[to]);
    let result = match from {
        Memory(from) => match memory::locate(machine, &from)? {
            Place::Shared(shared) => {
                let subscript = from.index.map(|it| machine.state.regs[it]);
                with_shared(machine, (name, size), to, shared, subscript)
            }
            Place::Cursor(offset) if name == "add" => {
                let (pool, field) = (
                    offset as usize / size_of::<Cursor>(),
                    offset as usize % size_of::<Cursor>(),
                );
                require(
                    field == offset_of!(Cursor, first),
                    Rule::Value,
                    "it is no cursor's first index",
                )?;
                machine.state.take_flags(Test::None);
                return perform::allocate(machine, to, pool as u16);
            }
            _ => return breach(Rule::Address, "emitted code has no business reading there"),
        },
        Immediate(bit)
            if (name, size, bit) == ("bts", 4, OUTLIER_BIT.into())
                && value.form == Form::Window =>
        {
            test = Test::WasMarked(to);
            value.with(Form::Marked)
        }
        Immediate(number) => with_number(machine, (name, size), to, number),
        Gpr(other, _) => with_register(machine, (name, size), to, other),
        _ => Value::default(),
    };
    if let ("shr", Form::Bytes(bytes)) = (name, result.form) {
        test = Test::Equal(bytes, [ZERO; 8], None);
    }
    machine.state.regs[to] = if result.form == Form::Unknown {
        Value::default()
    } else {
        result
    };
    machine.state.take_flags(test);
    Ok(())
}

/// A mnemonic, and the size of its destination.
type Operation<'a> = (&'a str, usize);

fn with_shared(
    machine: &Machine,
    operation: Operation,
    to: Reg,
    shared: Shared,
    subscript: Option<Value>,
) -> Value {
    let value = machine.state.regs[to];
    let from_plain = |form| {
        machine
            .plain(to)
            .map_or_else(Value::default, |it| Value::new(form, it))
    };
    let distance = |pool, from_first| {
        from_plain(Form::Dividing {
            pool,
            from_first,
            stage: Stage::Distance,
            bytes: 4,
        })
    };
    match (operation, shared) {
        (("sub", 8), Shared::Base(pool)) => distance(pool, false),
        (("sub", 8), Shared::First(pool)) => distance(pool, true),
        (("imul", 8), Shared::Inverse(pool)) if value.is_at(pool, Stage::Distance) => {
            value.at(Stage::Multiplied)
        }
        (("imul", 8), Shared::Reciprocal(pool)) if value.is_at(pool, Stage::Shortened) => {
            value.at(Stage::Rounding)
        }
        (("add", 8), Shared::PoolBase(pool)) => memory::to_record(machine, value, pool),
        (("sub", 8), Shared::PoolBase(pool))
            if value.form
                == (Form::Record {
                    pool,
                    plus_entry: false,
                }) =>
        {
            let index = Index {
                null: None,
                ..Index::of_object(pool, 4)
            };
            let scaled = |it: &Layout| value.with(Form::Scaled(index, it.record_bytes as i64));
            machine
                .layout(pool)
                .map_or_else(|_| Value::default(), scaled)
        }
        (("add", 8), Shared::Base(pool)) => match value.scaled() {
            Some((index, factor)) if (index.pool, factor) == (pool, machine.stride(pool)) => value
                .with(if index.null == Some(false) {
                    Form::Plain
                } else {
                    Form::PlainOrBase(pool)
                }),
            _ => Value::default(),
        },
        (("sub", 8), Shared::WindowStarts) => from_plain(Form::InWindow { bounded: false }),
        (("add", 4), Shared::WindowCodes) if value.form == (Form::InWindow { bounded: true }) => {
            value.with(Form::Window)
        }
        (("add", 8), Shared::WindowDeltas)
            if value.form == Form::Window && subscript == Some(value.with(Form::WindowNumber)) =>
        {
            value.with(Form::Plain)
        }
        (("add", 8), Shared::Groups) => Form::Group.into(),
        _ => Value::default(),
    }
}

fn with_number(machine: &Machine, operation: Operation, to: Reg, number: i64) -> Value {
    let value = machine.state.regs[to];
    let bytes = machine.bytes(&value);
    let byte = |at: i64| {
        usize::try_from(at)
            .ok()
            .and_then(|it| bytes.get(it))
            .map_or(ZERO, |it| *it)
    };
    match (operation, value.form) {
        (_, Form::Dividing { .. }) => divide(machine, operation, value, number).unwrap_or_default(),
        (("add", 8), _) if value.is_plain() => Value::new(Form::Plain, value.names.plus(number)),
        (("sub", 8), _) if value.is_plain() => Value::new(Form::Plain, value.names.plus(-number)),
        (("shr", 8), Form::Plain)
            if number == i64::from(SLOT_BITS) && machine.operand_from(&value.names) == Some(0) =>
        {
            Form::Slot.into()
        }
        (("sub", 4), Form::Slot) if number as u64 == ARENA_START >> SLOT_BITS => {
            Form::SlotInArena.into()
        }
        (("ror", 8), Form::Plain) => value.with(Form::Element(number)),
        (("shl", 8), Form::Index(_) | Form::Scaled(..)) => value.times(1 << (number & 63)),
        (("shr", 8), Form::Scaled(index, factor))
            if i64::from(factor.trailing_zeros()) >= number =>
        {
            value.with(Form::Scaled(index, factor >> number))
        }
        (("add", size), form @ Form::Apart { .. }) => value.with(hops::plus(form, size, number)),
        (("shr", 4), Form::Window) if number == i64::from(WINDOW_BITS) => {
            value.with(Form::WindowNumber)
        }
        (("btr", 4), Form::Outlier) if number == i64::from(OUTLIER_BIT) => value.with(Form::Window),
        (("shr", 4), Form::Null) => value,
        (("shr", 4), Form::Unknown) if (24..32).contains(&number) => Form::Place.into(),
        ((name, 4), _) if let Some(shuffle) = lanes::shuffle_of(name, number) => {
            lanes::shuffled(machine, value, shuffle)
        }
        (("shl", 8), Form::Lanes(..)) if number == 16 => lanes::raised(value),
        (("shl", 8), _) if number % 8 == 0 => {
            std::array::from_fn(|at| byte(at as i64 - number / 8)).into()
        }
        (("shr", 8), _) if number % 8 == 0 => {
            std::array::from_fn(|at| byte(at as i64 + number / 8)).into()
        }
        _ => Value::default(),
    }
}

/// The steps from a distance to a count of strides. One that is exact keeps the address's names;
/// one that rounds down is of use only for the operand's address.
fn divide(machine: &Machine, operation: Operation, value: Value, number: i64) -> Option<Value> {
    let Form::Dividing {
        pool,
        from_first,
        stage,
        bytes,
    } = value.form
    else {
        return None;
    };
    let stride = machine.stride(pool);
    let (is_power, twos) = (stride.count_ones() == 1, i64::from(stride.trailing_zeros()));
    let is_operand = !from_first && machine.operand_from(&value.names) == Some(0);
    let mut holder = Names::default();
    holder.holds_operand = true;
    let rounded = Value::new(value.form, holder).at(Stage::Count);
    Some(match (operation, stage) {
        (("ror", 8), Stage::Distance) if is_power && number == twos => value.at(Stage::Count),
        (("ror", 8), Stage::Multiplied) if number == twos => value.at(Stage::Count),
        (("add", 4), Stage::Bounded) if number == 1 => {
            value.with(Form::Index(Index::of_object(pool, bytes)))
        }
        _ if !is_operand => return None,
        (("shr", 8), Stage::Distance) if is_power && number == twos => rounded,
        (("and", 4), Stage::Distance) if is_power && number == stride - 1 => {
            Form::Remainder(pool).into()
        }
        (("shr", 8), Stage::Distance) if number == twos.min(4) => value.at(Stage::Shortened),
        (("shr", 8), Stage::Rounding) => rounded,
        _ => return None,
    })
}

fn with_register(machine: &mut Machine, operation: Operation, to: Reg, from: Reg) -> Value {
    let (value, other) = (machine.state.regs[to], machine.state.regs[from]);
    let is_destination = value.is_plain() && machine.word(&value) == Some((Side::Old, 0));
    match (operation, value.form, other.form) {
        (("xor", _), ..) if to == from => bytes_of(0).into(),
        (("sub", 8), _, Form::Rounded(pool))
            if value.is_at(pool, Stage::Distance)
                && machine.operand_from(&value.names) == Some(0)
                && other.names.holds_operand =>
        {
            Form::Remainder(pool).into()
        }
        (("sub", 8), ..) if let Some(apart) = hops::apart(machine, value, &other) => apart,
        (("sub", 8), ..) if is_destination => {
            machine.state.step.switch.first = other.number();
            Form::Case.into()
        }
        (("add", 8), Form::Row, _) if machine.state.step.switch.row.is_none() => {
            machine.state.step.switch.row = other.number();
            value
        }
        (("or", 8), ..) if let Some(index) = lanes::united(machine, value, &other) => index,
        (("or", 8), ..) => {
            let (first, second) = (machine.bytes(&value), machine.bytes(&other));
            let bytes = std::array::from_fn(|at| match (first[at], second[at]) {
                (ZERO, byte) | (byte, ZERO) => byte,
                (first, second) => first.join(second),
            });
            bytes.into()
        }
        _ => Value::default(),
    }
}

/// What the flags say after `cmp`, or after `test`.
fn comparison(
    machine: &mut Machine,
    is_cmp: bool,
    first: Operand,
    second: Operand,
) -> Verdict<Test> {
    let shared = |memory| Shared::at(&memory, machine.subject);
    let (reg, size) = match (first, second) {
        (Gpr(reg, size), _) => (reg, size),
        (Memory(memory), Immediate(0))
            if is_cmp && shared(memory) == Some(Shared::ReturnedIndex) =>
        {
            return Ok(Test::IsResultPlain);
        }
        (Memory(memory), _) if shared(memory) == Some(Shared::Hidden) => return Ok(Test::None),
        (Memory(hop), Immediate(code)) if is_cmp => {
            return hops::compare(machine, &hop, code as u8);
        }
        _ => return breach(Rule::Value, "it is not the program's comparison"),
    };
    let value = machine.state.regs[reg];
    let low = |value: &Value| extend(&machine.bytes(value), size, false);
    Ok(match second {
        _ if !is_cmp && first != second => Test::None,
        _ if !is_cmp && size == 4 && value.index().is_some() => Test::IsOutlier(reg),
        _ if !is_cmp => Test::Equal(low(&value), [ZERO; 8], (size == 8).then_some(reg)),
        Memory(memory) if size == 8 => match (shared(memory), memory.absolute()) {
            (Some(Shared::Limit(pool)), _) => Test::BelowLimit(reg, pool),
            (Some(Shared::Reach(pool)), _) => Test::BelowReach(reg, pool),
            (Some(Shared::Base(pool)), _) => Test::IsBase(reg, pool),
            (Some(Shared::Palette(palette)), _)
                if let Some(place) = memory.index
                    && machine.state.regs[place].form == Form::Place =>
            {
                Test::IsInPalette(place, reg, palette)
            }
            (Some(Shared::Allocator), _) => Test::IsAllocator,
            (None, Some(literal)) if let Some(address) = machine.subject.number(literal, 8) => {
                let is_destination = machine.are_old(&low(&value))?;
                require(
                    is_destination,
                    Rule::Value,
                    "it compares something other than the destination",
                )?;
                Test::IsDestination(address)
            }
            _ => return breach(Rule::Address, "emitted code has no business reading there"),
        },
        Memory(_) => return breach(Rule::Address, "emitted code has no business reading there"),
        Gpr(other, _) => Test::Equal(low(&value), low(&machine.state.regs[other]), None),
        Immediate(number) if size == 8 || matches!(value.form, Form::Entry | Form::SlotInArena) => {
            Test::Below(reg, number)
        }
        _ => Test::None,
    })
}

/// The few instructions that emitted code has for vector and mask registers.
fn vector(machine: &mut Machine, instruction: &Instruction) -> Verdict {
    let (is_fill, shared) = (machine.kind() == Kind::Fill, |it| {
        Shared::at(&it, machine.subject)
    });
    match (instruction.name, &instruction.operands[..]) {
        ("movq" | "vmovq", &[Other(to), Gpr(from, 8)]) => {
            machine.state.step.vector = Some((to, [machine.bytes_in(from), [ZERO; 8]]));
        }
        ("pinsrq" | "vpinsrq", &[Other(to), .., Gpr(from, 8), Immediate(1)])
            if let Some((_, [low, _])) = machine.state.step.vector.filter(|it| it.0 == to) =>
        {
            machine.state.step.vector = Some((to, [low, machine.bytes_in(from)]));
        }
        ("kmovq", &[Gpr(to, 8), Other(_)]) if is_fill => machine.state.set(to, Value::default()),
        ("kmovq", &[Memory(to), Other(_)]) if is_fill && shared(to) == Some(Shared::Mask) => {}
        ("vmovdqu8", &[Memory(to), Other(_)])
            if is_fill && shared(to) == Some(Shared::Buffer(0)) =>
        {
            machine.state.step.buffer.fill(Byte::Unknown);
        }
        _ => {
            return breach(
                Rule::Value,
                "it is not the program's instruction, on the program's values",
            );
        }
    }
    Ok(())
}
