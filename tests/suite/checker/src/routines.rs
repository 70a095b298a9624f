//! Calls to the runtime's generic routines, the words that are pushed for them, and the meter.
//!
//! A routine changes no register, so any other may hold an index meanwhile. It does take the flags,
//! and its slow path uses the buffer and the scratch area's address.

use crate::decode::Operand::{Gpr, Immediate, Memory, Other};
use crate::decode::{Instruction, RSP};
use crate::flaw::{Rule, Verdict, breach, require};
use crate::machine::Machine;
use crate::original::Original;
use crate::shared::Shared;
use crate::state::State;
use crate::step::Test;
use crate::value::{Byte, Form, Names, Side, Value, bytes_of, extend};

/// By the psABI.
const RED_ZONE: i64 = 128;

/// Says whether `emitted` is one of those instructions, and accounts for it if so.
pub fn attempt(machine: &mut Machine, emitted: &Instruction) -> Verdict<bool> {
    let shared = (emitted.memory()).and_then(|it| Shared::at(&it.1, machine.subject));
    // Inside the red zone, a `push` or a `pop` can only be the program's.
    let words = words_below_red_zone(machine.state);
    match (emitted.name, &emitted.operands[..], shared, words) {
        ("push", &[Gpr(reg, 8)], _, Some(words)) => {
            let value = machine.state.regs[reg];
            push(machine.state, words, value)?;
        }
        // At any other length it has a prefix, which may make it push two bytes.
        ("push", &[Immediate(number)], _, Some(words))
            if matches!(emitted.end - emitted.address, 2 | 5) =>
        {
            push(machine.state, words, bytes_of(number as u64).into())?;
        }
        ("pop", &[Gpr(to, 8)], _, Some(words @ 1..=2)) => {
            let value = std::mem::take(&mut machine.state.step.pushed[words - 1]);
            move_stack(machine.state, words - 1);
            machine.state.set(to, value);
        }
        ("call", _, Some(Shared::Load(size)), _) => load(machine, size)?,
        ("call", _, Some(Shared::Store(size)), _) => store(machine, size)?,
        ("call", _, Some(Shared::Tick), _) => {
            require_between(machine)?;
            call(machine.state, 0)?;
        }
        ("sub", &[Memory(meter), Immediate(1..)], Some(Shared::Meter), _) if meter.size == 4 => {
            require_between(machine)?;
            machine.state.take_flags(Test::None);
        }
        _ => return Ok(false),
    }
    Ok(true)
}

fn words_below_red_zone(state: &State) -> Option<usize> {
    let pointer = Some(&state.regs[RSP]).filter(|it| it.is_plain())?;
    let bytes = usize::try_from(pointer.names.offset(RSP)? - RED_ZONE).ok()?;
    bytes.is_multiple_of(8).then_some(bytes / 8)
}

fn move_stack(state: &mut State, words: usize) {
    let names = Names::of(RSP).plus(-RED_ZONE - 8 * words as i64);
    state.regs[RSP] = Value::new(Form::Plain, names);
}

fn push(state: &mut State, words: usize, value: Value) -> Verdict {
    let Some(place) = state.step.pushed.get_mut(words) else {
        return breach(Rule::Exit, "no routine takes that many words");
    };
    (*place, state.step.frame) = (value, [None; 3]);
    move_stack(state, words + 1);
    Ok(())
}

/// A loop is charged at its first instruction, before anything of that is done.
fn require_between(machine: &Machine) -> Verdict {
    let step = &machine.state.step;
    require(
        step.is_over || !(step.has_result || step.has_stored || step.is_slow || step.has_pushed),
        Rule::Order,
        "the meter is charged in the middle of an instruction",
    )
}

/// What every routine does, to a caller that has pushed this many `words`.
fn call(state: &mut State, words: usize) -> Verdict {
    require(
        words_below_red_zone(state) == Some(words),
        Rule::Exit,
        "a routine's words are not just below the red zone",
    )?;
    state.take_flags(Test::None);
    let step = &mut state.step;
    (step.buffer, step.codes) = ([Byte::Unknown; 64], [None; 8]);
    (step.is_slow, step.frame) = (false, [None; 3]);
    Ok(())
}

/// A load or a store, whose address is the last of its `words`.
fn access<'a>(machine: &mut Machine<'a>, size: usize, words: usize) -> Verdict<&'a Original> {
    call(machine.state, words)?;
    let (original, step) = (machine.current()?, &machine.state.step);
    let address = &step.pushed[words - 1];
    require(
        !step.has_stored,
        Rule::Order,
        "a routine is called after a store",
    )?;
    require(
        address.is_plain() && machine.operand_from(&address.names) == Some(0),
        Rule::Address,
        "a routine gets something other than the operand's address",
    )?;
    // It uses the address's top bits as a subscript, unchecked.
    require(
        step.is_in_arena,
        Rule::Address,
        "a routine gets an address that may be outside the pools' slots",
    )?;
    require(
        size == original.operand_size(),
        Rule::Value,
        "the routine is for another size",
    )?;
    require(
        !(machine.subject.threaded && original.is_atomic()),
        Rule::Value,
        "an atomic instruction has lost its lock",
    )?;
    Ok(original)
}

fn load(machine: &mut Machine, size: usize) -> Verdict {
    let loads = access(machine, size, 1)?.effects.loads;
    require(loads, Rule::Value, "the program loads nothing here")?;
    let step = &mut machine.state.step;
    let old: Vec<Byte> = (0..size).map(|at| Byte::Of(Side::Old, at as i8)).collect();
    match size {
        ..=8 => step.pushed[0] = extend(&old, size, false).into(),
        _ => step.buffer[..size].copy_from_slice(&old),
    }
    step.is_fetched = true;
    Ok(())
}

fn store(machine: &mut Machine, size: usize) -> Verdict {
    let step = &machine.state.step;
    let (given, words) = match size {
        ..=8 => (machine.bytes(&step.pushed[0]).to_vec(), 2),
        _ => (step.buffer.to_vec(), 1),
    };
    let original = access(machine, size, words)?;
    // A mask comes between the two operands, whether it is `k1` or a vector.
    let is_masked = matches!(
        original.instruction.operands[..],
        [Memory(_), Other(_), Other(_), ..]
    );
    require(
        original.effects.stores && !is_masked,
        Rule::Value,
        "the program does not store its whole operand here",
    )?;
    require(
        (0..size).all(|at| given[at] == machine.new_byte(at)),
        Rule::Value,
        "a routine stores something other than the program's value",
    )?;
    let step = &mut machine.state.step;
    (step.has_stored, step.is_committed) = (true, true);
    Ok(())
}
