//! The ways in which emitted code does an original instruction.
//!
//! Most are done by the instruction itself, on its own operand or on a stand-in. Plain loads and
//! stores are done piece by piece, and judged when the next instruction starts.

use crate::decode::Operand::{self, Gpr, Immediate, Memory, Other};
use crate::decode::{Instruction, RAX, RCX, RDI, Reg, members};
use crate::effects::{AF, ALL_FLAGS, CALLER_SAVED, Flags, PF, SF, ZF};
use crate::flaw::{Rule, Verdict, breach, require};
use crate::machine::Machine;
use crate::memory::{self, Place};
use crate::original::{Kind, Original};
use crate::record::{Held, Position};
use crate::shared::Shared;
use crate::step::Test;
use crate::value::{Byte, Form, Index, Names, Side, Value, extend};
use analysis::layout::Encoding;
use emitter::PoolId;

/// Whether `emitted` is the original with, at most, something else for its memory operand.
fn resembles(emitted: &Instruction, original: &Instruction) -> bool {
    let free = original.memory().map(|it| it.0);
    let mut pairs = emitted
        .operands
        .iter()
        .zip(&original.operands[..])
        .enumerate();
    (emitted.name, emitted.repeats) == (original.name, original.repeats)
        && emitted.operands.len() == original.operands.len()
        && pairs.all(|(position, pair)| pair.0 == pair.1 || Some(position) == free)
}

/// Whether `emitted` is the original itself, with the program's values in all that it reads.
pub fn is_copy(machine: &Machine, emitted: &Instruction) -> bool {
    machine.original.is_some_and(|original| {
        resembles(emitted, &original.instruction)
            && emitted.operands == original.instruction.operands
            && emitted.locked == original.instruction.locked
            && machine
                .state
                .has(original.effects.reads | original.effects.address)
    })
}

/// Says whether `emitted` does the current instruction, and accounts for it if so.
pub fn attempt(machine: &mut Machine, emitted: &Instruction) -> Verdict<bool> {
    if tests_triple(machine, emitted)? {
        return Ok(true);
    }
    let Some(original) = machine
        .original
        .filter(|it| it.kind != Kind::Nothing && resembles(emitted, &it.instruction))
    else {
        return Ok(false);
    };
    if is_copy(machine, emitted) {
        require(
            !machine.state.step.has_stored,
            Rule::Order,
            "the original runs after a store",
        )?;
        let may_fault = original.operand.is_none() || machine.may_fault;
        require(
            may_fault,
            Rule::Snapshot,
            "an access that may fault has no snapshot",
        )?;
        return run(machine, original).map(|()| true);
    }
    if on_indices(machine, original, emitted)? {
        return Ok(true);
    }
    let Some((position, _)) = original
        .instruction
        .memory()
        .filter(|_| original.operand.is_some())
    else {
        return Ok(false);
    };
    let is_plain_store = matches!(original.kind, Kind::Store(_) | Kind::StoreNumber(_));
    if matches!(original.kind, Kind::Load { .. })
        || is_plain_store && !machine.state.step.is_slow
        || !machine.state.has(original.effects.reads)
    {
        return Ok(false);
    }
    let size = original.operand_size();
    let is_atomic = machine.subject.threaded && original.is_atomic();
    let done = match emitted.operands[position] {
        Gpr(reg, found) if found == size && !is_atomic => on_register(machine, original, reg)?,
        Memory(stand_in) => match memory::locate(machine, &stand_in)? {
            Place::Record(pool, positions) => {
                let keeps_lock = !is_atomic || emitted.locked == original.instruction.locked;
                require(
                    keeps_lock,
                    Rule::Value,
                    "an atomic instruction has lost its lock",
                )?;
                on_record(machine, original, pool, &positions, stand_in.size)?
            }
            Place::Shared(Shared::Buffer(0)) if stand_in.size == size && !is_atomic => {
                on_buffer(machine, original)?
            }
            _ => false,
        },
        _ => false,
    };
    Ok(done)
}

fn is_null_test(original: &Original) -> bool {
    let operands: &[Operand] = &original.instruction.operands;
    matches!((original.instruction.name, operands), ("cmp", [Memory(it), Immediate(0)]) if it.size == 8)
}

/// A test of just those bits of a record that are the operand's index.
fn tests_triple(machine: &mut Machine, emitted: &Instruction) -> Verdict<bool> {
    let (Some(original), "test", &[Memory(around), Immediate(bits)]) = (
        machine.original.filter(|it| is_null_test(it)),
        emitted.name,
        &emitted.operands[..],
    ) else {
        return Ok(false);
    };
    let Place::Record(pool, positions) = memory::locate(machine, &around)? else {
        return Ok(false);
    };
    let layout = machine.layout(pool)?;
    let is_covered = |&position: &Position| matches!(layout.triple_in(position), Some((0, _, first)) if bits as u32 == 0xff_ffff << (8 * first));
    if around.size != 4 || positions.is_empty() || !positions.iter().all(is_covered) {
        return Ok(false);
    }
    run(machine, original)?;
    machine.state.flags &= !(PF | SF | AF);
    Ok(true)
}

/// The machine has run `original`, and has its results in the program's registers.
pub fn run(machine: &mut Machine, original: &Original) -> Verdict {
    let (effects, state) = (&original.effects, &mut *machine.state);
    require_flags(state.flags, original)?;
    let saves = original.instruction.name == "push" && original.operand.is_none();
    let reads_callers = (effects.reads | effects.address) & state.callers != 0;
    require(
        saves || !reads_callers,
        Rule::Value,
        "a clone reads its caller's index",
    )?;
    state.advance(original, original.instruction.end);
    members(effects.writes).for_each(|reg| state.regs[reg] = Value::of(reg));
    state.flags |= effects.flags_killed;
    Ok(())
}

pub fn require_flags(flags: Flags, original: &Original) -> Verdict {
    let has_all = original.effects.flags_read & !flags == 0;
    require(
        has_all,
        Rule::Value,
        "it reads flags that are not the program's",
    )
}

/// The flags that come out the same from indices as from their addresses.
fn comparable(outliers: bool) -> Flags {
    if outliers { ZF } else { ALL_FLAGS & !(PF | AF) }
}

/// A copy, a test, a comparison or a conditional move of indices into one pool.
fn on_indices(machine: &mut Machine, original: &Original, emitted: &Instruction) -> Verdict<bool> {
    let index = |position: usize| {
        let (&Gpr(reg, 8), wanted) = (
            emitted.operands.get(position)?,
            original.instruction.operands[position],
        ) else {
            return None;
        };
        let value = &machine.state.regs[reg];
        let is_wanted = match wanted {
            Memory(_) => value.names.word == Some((Side::Old, 0)),
            _ => value.names.is(reg),
        };
        value.index().filter(|_| is_wanted)
    };
    let both = || index(0)?.join(index(1)?);
    let (result, reliable) = match (emitted.name, &emitted.operands[..]) {
        ("mov", &[Gpr(to, 8), _])
            if original.operand.is_none()
                && let Some(it) = index(1) =>
        {
            (Some((to, it)), 0)
        }
        ("test", [first, second])
            if first == second
                && let Some(it) = index(0) =>
        {
            // An outlier's code is positive, whatever its value is.
            (None, if it.outliers { !(PF | SF) } else { !PF })
        }
        ("cmp", _) if let Some(it) = both() => (None, comparable(it.outliers)),
        (name, &[Gpr(to, 8), _])
            if name.starts_with("cmov")
                && let Some(it) = both() =>
        {
            (Some((to, it)), 0)
        }
        _ => return Ok(false),
    };
    run(machine, original)?;
    match result {
        Some((to, index)) => machine.state.regs[to].form = Form::Index(index),
        None => machine.state.flags &= reliable,
    }
    Ok(true)
}

/// One that stores is run twice: for its result, and after the store for its flags.
fn on_register(machine: &mut Machine, original: &Original, reg: Reg) -> Verdict<bool> {
    let size = original.operand_size();
    if !original.effects.loads || !machine.are_old(&machine.bytes_in(reg)[..size])? {
        return Ok(false);
    }
    if original.effects.stores && !machine.state.step.has_result {
        require_flags(machine.state.flags, original)?;
        machine.state.regs[reg] = std::array::from_fn(|at| match at < size {
            true => Byte::Of(Side::New, at as i8),
            false => Byte::Unknown,
        })
        .into();
        machine.state.flags &= !original.effects.flags_written;
        (machine.state.step.has_result, machine.state.step.test) = (true, Test::None);
        return Ok(true);
    }
    if original.effects.stores {
        // Until then it can only be a check that happens to look the same.
        if require_stored(machine).is_err() {
            return Ok(false);
        }
        machine.state.regs[reg] = Value::default();
    }
    run(machine, original).map(|()| true)
}

fn on_record(
    machine: &mut Machine,
    original: &Original,
    pool: PoolId,
    positions: &[Position],
    size: usize,
) -> Verdict<bool> {
    let layout = machine.layout(pool)?;
    let is_as_it_is = |&position: &Position| {
        (0..size).all(|at| layout.held(position, at) == Held::Byte(at as i64))
    };
    let mut reliable = ALL_FLAGS;
    if positions.is_empty() || machine.state.step.has_stored {
        return Ok(false);
    }
    if size != original.operand_size() || !positions.iter().all(is_as_it_is) {
        if !is_null_test(original) {
            return Ok(false);
        }
        // A code is zero just if its pointer is null.
        for &position in positions {
            reliable &= match layout.held(position, 0) {
                Held::Code(
                    0,
                    Encoding::Index {
                        bytes: 4,
                        outliers: false,
                        ..
                    },
                ) if size == 4 => !PF,
                Held::Code(0, encoding) if crate::record::code_form(encoding).1 == size => {
                    !(PF | SF)
                }
                _ => return Ok(false),
            };
        }
    }
    run(machine, original)?;
    machine.state.flags &= reliable;
    Ok(true)
}

fn on_buffer(machine: &mut Machine, original: &Original) -> Verdict<bool> {
    let (size, effects) = (original.operand_size().min(64), &original.effects);
    if effects.loads && !machine.are_old(&machine.state.step.buffer[..size])? {
        return breach(Rule::Value, "the buffer does not hold the operand");
    }
    if !effects.stores || machine.state.step.is_slow {
        run(machine, original)?;
        machine.state.step.owed = effects.stores.then_some(size);
        return Ok(true);
    }
    require_flags(machine.state.flags, original)?;
    let only_stores = effects.writes == 0 && effects.flags_written == 0;
    require(
        only_stores,
        Rule::Order,
        "it has effects before its value is seen to fit",
    )?;
    let step = &mut machine.state.step;
    (0..size).for_each(|at| step.buffer[at] = Byte::Of(Side::New, at as i8));
    step.has_result = true;
    Ok(true)
}

fn require_stored(machine: &Machine) -> Verdict {
    if machine.state.step.is_committed {
        return Ok(());
    }
    let missing = memory::require_checks(machine)? & !machine.state.step.stored;
    require(
        missing == 0,
        Rule::Value,
        "part of the operand is not stored",
    )
}

/// `malloc` or `new` in line has left its result in `reg`.
pub fn allocate(machine: &mut Machine, reg: Reg, pool: PoolId) -> Verdict {
    let original = machine.current()?;
    let is_taken = original.allocates() && machine.state.step.has_stored;
    require(is_taken, Rule::Value, "no object has been taken")?;
    call_in_line(machine, original);
    machine.state.step.undefined &= !(1 << RAX);
    machine.state.regs[reg] = Value::new(Form::Index(Index::of_object(pool, 4)), Names::of(RAX));
    Ok(())
}

pub fn free(machine: &mut Machine) -> Verdict {
    let original = machine.current()?;
    require(
        original.frees(),
        Rule::Value,
        "an object is freed without a call to free",
    )?;
    call_in_line(machine, original);
    machine.state.step.must_return = original.kind == Kind::IndirectJump;
    Ok(())
}

fn call_in_line(machine: &mut Machine, original: &Original) {
    let state = &mut *machine.state;
    state.values().for_each(|it| it.names.forget(CALLER_SAVED));
    members(CALLER_SAVED).for_each(|reg| state.constants[reg] = None);
    (state.point.address, state.tested) = (original.instruction.end, None);
    state.step = Default::default();
    (state.step.is_over, state.step.undefined) = (true, CALLER_SAVED);
}

/// At a boundary, completes an instruction that has been done piece by piece.
pub fn conclude(machine: &mut Machine) -> Verdict {
    let step = &machine.state.step;
    let is_clean = step.owed.is_none() && !step.has_pushed && !step.must_return;
    require(is_clean, Rule::Value, "an instruction is left half done")?;
    let has_begun =
        step.object.is_some() || step.is_fetched || step.has_stored || step.destination.is_some();
    let Some(original) = machine.original.filter(|_| has_begun) else {
        return Ok(());
    };
    let mut next = original.instruction.end;
    match (original.kind, step.destination, step.vector) {
        (Kind::IndirectJump, Some(destination), _) => next = destination,
        (Kind::Load { to, size, signed }, ..) => {
            return conclude_load(machine, original, to, size, signed);
        }
        (Kind::Fill, ..) if original.instruction.repeats => {
            return conclude_fill(machine, original);
        }
        (Kind::Fill, ..) => {}
        (_, _, Some((reg, halves))) => {
            let instruction = &original.instruction;
            let is_move = instruction.name.trim_start_matches('v').starts_with("mov");
            let is_loaded = matches!(instruction.operands[..], [Other(to), Memory(from)] if to == reg && from.size == 16);
            let is_right = is_move && is_loaded && machine.are_old(halves.as_flattened())?;
            require(
                is_right,
                Rule::Value,
                "a vector register gets something else",
            )?;
        }
        _ if original.effects.stores && original.effects.writes == 0 => require_stored(machine)?,
        _ => return breach(Rule::Value, "the instruction has not been done"),
    }
    machine.state.advance(original, next);
    machine.state.flags &= !original.effects.flags_written;
    Ok(())
}

/// Whatever holds the operand's old contents now holds the register `to`.
fn conclude_load(
    machine: &mut Machine,
    original: &Original,
    to: Reg,
    size: usize,
    signed: bool,
) -> Verdict {
    let loaded = original.operand_size();
    let mut results = [None; 2];
    for (result, value) in results
        .iter_mut()
        .zip([machine.state.regs[to], machine.state.spills[to]])
    {
        let bytes = machine.bytes(&value);
        let extended = extend(&extend(&bytes, loaded, signed), size, false);
        if value.index().is_some() && loaded == 8 && value.names.word == Some((Side::Old, 0)) {
            *result = Some(Value::new(value.form, Names::of(to)));
        } else if bytes == extended && machine.are_old(&bytes[..loaded])? {
            *result = Some(Value::of(to));
        }
    }
    let state = &mut *machine.state;
    state.advance(original, original.instruction.end);
    state.regs[to] = results[0].unwrap_or(state.regs[to]);
    state.spills[to] = results[1].unwrap_or_default();
    Ok(())
}

/// `rep stos` leaves `rcx` zero, and `rdi` beyond what it has stored.
fn conclude_fill(machine: &mut Machine, original: &Original) -> Verdict {
    let state = &mut *machine.state;
    let is_zero = |it: &Value| it.number() == Some(0);
    let is_beyond = |it: &Value| it.is_plain() && it.names.offset(RDI).is_some_and(|it| it < 0);
    let found = [&state.regs, &state.spills].map(|it| [is_zero(&it[RCX]), is_beyond(&it[RDI])]);
    state.advance(original, original.instruction.end);
    for (values, found) in [&mut state.regs, &mut state.spills].into_iter().zip(found) {
        for (reg, _) in [RCX, RDI].into_iter().zip(found).filter(|it| it.1) {
            values[reg] = Value::of(reg);
        }
    }
    Ok(())
}
