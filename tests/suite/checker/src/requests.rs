//! The two ways of asking the runtime for something: a request, and a trap.

use crate::decode::{RCX, RSP};
use crate::flaw::{Rule, Verdict, breach, require};
use crate::machine::Machine;
use crate::perform;
use crate::value::{Byte, Form, Names, Side, Value};
use emitter::Trap;
use emitter::descriptors::HELPER_FRAME;

/// The tags of `Request`, which has a fixed representation.
const FETCH: u8 = 0;
const COMMIT: u8 = 1;
const COMMIT_CHANGES: u8 = 2;
const STRING: u8 = 3;
const SYSTEM_CALL: u8 = 4;
const COMMIT_MASKED: u8 = 5;
const RETURNED: u8 = 6;

/// Checks the request's frame, and gives the stack pointer the value that the runtime works out.
pub fn enter(machine: &mut Machine) -> Verdict {
    let state = &mut *machine.state;
    let is_below = state.regs[RSP].is_plain()
        && state.regs[RSP].names.offset(RSP) == Some(HELPER_FRAME.into());
    require(
        is_below,
        Rule::Exit,
        "the request is not just below the red zone",
    )?;
    let address = state.point.address;
    let is_named = state.step.frame[..2] == [Some(address as u32), Some((address >> 32) as u32)];
    require(
        is_named,
        Rule::Exit,
        "the request names another instruction",
    )?;
    state.regs[RSP] = Value::of(RSP);
    Ok(())
}

/// Does what the runtime would, after [`enter`].
pub fn serve(machine: &mut Machine) -> Verdict {
    let step = &machine.state.step;
    require(
        !step.has_stored,
        Rule::Order,
        "a request comes after a store",
    )?;
    let [tag, size, ..] = step.frame[2].unwrap_or(u32::MAX).to_le_bytes();
    match tag {
        FETCH => {
            let is_operand = step.is_slow && machine.current()?.operand_size() == usize::from(size);
            require(
                is_operand,
                Rule::Exit,
                "it fetches something other than the operand",
            )?;
            let step = &mut machine.state.step;
            step.buffer = std::array::from_fn(|at| match at < size.into() {
                true => Byte::Of(Side::Old, at as i8),
                false => Byte::Unknown,
            });
            step.is_fetched = true;
        }
        COMMIT | COMMIT_CHANGES | COMMIT_MASKED => {
            let is_operand = machine.state.step.owed.take() == Some(size.into());
            require(
                is_operand,
                Rule::Exit,
                "it commits something other than the operand",
            )?;
        }
        STRING if machine.current()?.instruction.is_string() => {
            perform::run(machine, machine.current()?)?
        }
        SYSTEM_CALL if machine.current()?.instruction.name == "syscall" => {
            machine.state.regs[RCX] = Form::Answer.into();
        }
        RETURNED => {}
        _ => return breach(Rule::Exit, "the request does not suit the instruction"),
    }
    machine.state.regs[RSP] = Value::new(Form::Plain, Names::of(RSP).plus((-HELPER_FRAME).into()));
    Ok(())
}

pub fn trap(machine: &Machine, trap: Option<Trap>) -> Verdict {
    let step = &machine.state.step;
    require(!step.has_stored, Rule::Order, "a trap comes after a store")?;
    require(machine.may_fault, Rule::Snapshot, "a trap has no snapshot")?;
    let shown = machine.bytes(&step.misfit);
    let is_shown = match trap {
        None => return breach(Rule::Control, "the trap has no reason"),
        Some(Trap::Misfit { at, len }) => (0..len.min(8).into())
            .all(|byte| shown[byte] == machine.new_byte(usize::from(at) + byte)),
        Some(Trap::Destination) => machine.are_old(&shown)?,
        Some(_) => true,
    };
    require(is_shown, Rule::Exit, "the runtime is shown another value")
}
