//! Jumps, calls and returns: where each may go, and in what state.

use crate::conditions::assume;
use crate::decode::Operand::{Gpr, Memory};
use crate::decode::{Instruction, RAX, RCX, RSP, Regs, members};
use crate::effects::{CALLEE_SAVED, CALLER_SAVED, are_opposite};
use crate::flaw::{Rule, Verdict, breach, require};
use crate::liveness::Point;
use crate::machine::Machine;
use crate::original::Kind;
use crate::perform;
use crate::shared::Shared;
use crate::state::State;
use crate::step::{Step, Test};
use crate::value::{Form, Index, Value};
use emitter::Recovery;

/// What follows an instruction that is not a request or a trap.
pub enum Transfer {
    /// Places in the region: one in the present state, if there is a way to it, and others in their own.
    Within(Option<u64>, Vec<(u64, Box<State>)>),
    /// Original code, which must be able to do without these registers.
    Leaves { spared: Regs },
    /// A return from a clone, with an index for its result.
    ReturnsIndex(Index),
    /// A clone's code in its first state, and the caller's state after it.
    CallsClone {
        entry: u64,
        callee: Box<State>,
        after: Box<State>,
    },
    /// An import, which gets the caller-saved registers as they are.
    CallsImport { after: Box<State> },
}

const LEAVES: Transfer = Transfer::Leaves { spared: 0 };

/// `None` if it is no transfer. `recovery` is its snapshot's.
pub fn transfer(
    machine: &mut Machine,
    emitted: &Instruction,
    recovery: Option<&Recovery>,
) -> Verdict<Option<Transfer>> {
    Ok(Some(match (emitted.name, emitted.target()) {
        ("jmp", Some(target)) if machine.subject.has_code_at(target) => {
            Transfer::Within(Some(target), Vec::new())
        }
        ("jmp", _) => jump_out(machine, emitted)?,
        ("call", _) => call(machine, emitted, recovery)?,
        ("ret", _) => ret(machine, emitted)?,
        ("jrcxz", Some(target)) => answer(machine, emitted, target)?,
        (_, Some(target)) => branch(machine, emitted, target)?,
        _ => return Ok(None),
    }))
}

fn branch(machine: &mut Machine, emitted: &Instruction, target: u64) -> Verdict<Transfer> {
    let (condition, mut taken) = (&emitted.name[1..], Box::new(machine.state.clone()));
    let can_jump = decide(
        &mut Machine {
            state: &mut taken,
            ..*machine
        },
        condition,
        true,
    )?;
    let next = decide(machine, condition, false)?.then_some(emitted.end);
    Ok(Transfer::Within(
        next,
        Vec::from_iter(can_jump.then_some((target, taken))),
    ))
}

/// Takes `condition` to be true or false, and says whether it can be.
fn decide(machine: &mut Machine, condition: &str, holds: bool) -> Verdict<bool> {
    let (Kind::Branch(target), Test::None) = (machine.kind(), machine.state.step.test) else {
        return Ok(assume(machine, condition, holds));
    };
    let (original, state) = (machine.current()?, &mut *machine.state);
    let wanted = &original.instruction.name[1..];
    let is_same = wanted == condition;
    require(
        is_same || are_opposite(wanted, condition),
        Rule::Control,
        "it tests something else",
    )?;
    perform::require_flags(state.flags, original)?;
    if matches!(condition, "e" | "ne") {
        state.learn_null((condition == "e") == holds);
    }
    state.advance(
        original,
        if is_same == holds {
            target
        } else {
            original.instruction.end
        },
    );
    Ok(true)
}

/// The runtime has made a system call itself, unless its answer is zero.
fn answer(machine: &mut Machine, emitted: &Instruction, target: u64) -> Verdict<Transfer> {
    require(
        machine.state.regs[RCX].form == Form::Answer,
        Rule::Control,
        "it tests something else",
    )?;
    let unmade = Box::new(machine.state.clone());
    perform::run(machine, machine.current()?)?;
    Ok(Transfer::Within(Some(emitted.end), vec![(target, unmade)]))
}

fn jump_out(machine: &mut Machine, emitted: &Instruction) -> Verdict<Transfer> {
    let (step, address) = (&machine.state.step, machine.state.point.address);
    require(
        !step.has_stored && step.owed.is_none(),
        Rule::Order,
        "the region is left after a store",
    )?;
    if emitted.target() == Some(address) && !step.has_pushed {
        return Ok(LEAVES);
    }
    let original = machine
        .current()
        .or_else(|_| breach(Rule::Control, "it leaves for another instruction"))?;
    let next = original.instruction.end;
    let has_return_address =
        step.has_pushed && step.frame[..2] == [Some(next as u32), Some((next >> 32) as u32)];
    let is_ready = match original.kind {
        Kind::Call => has_return_address,
        kind => kind == Kind::IndirectJump,
    };
    let goes_there = match emitted.operands[..] {
        [Gpr(reg, 8)] if machine.state.regs[reg].form == Form::Row => return switch(machine),
        [Memory(from)] if Shared::at(&from, machine.subject) == Some(Shared::Buffer(0)) => {
            machine.are_old(&step.buffer[..8])?
        }
        _ if emitted.target().is_some() => emitted.target() == original.instruction.target(),
        _ => perform::is_copy(machine, emitted) && machine.may_fault,
    };
    require(
        is_ready && goes_there,
        Rule::Control,
        "it leaves for another instruction",
    )?;
    Ok(LEAVES)
}

/// An entry of 0 is for the destinations that are not cases.
fn switch(machine: &Machine) -> Verdict<Transfer> {
    let (known, mut ways) = (machine.state.step.switch, Vec::new());
    let (Some(first), Some(len), Some(table), Some(row)) =
        (known.first, known.len, known.table, known.row)
    else {
        return breach(Rule::Control, "a jump table's subscript is unchecked");
    };
    for distance in 0..len {
        let Some(entry) = machine.subject.number(table + 2 * distance, 2) else {
            return breach(Rule::Address, "a jump table is too short");
        };
        if entry != 0 {
            let mut state = Box::new(machine.state.clone());
            state.step.destination = Some(first + distance);
            ways.push((row + entry, state));
        }
    }
    Ok(Transfer::Within(Some(row), ways))
}

fn ret(machine: &Machine, emitted: &Instruction) -> Verdict<Transfer> {
    let state = &*machine.state;
    if state.step.must_return {
        require(
            state.has(!CALLER_SAVED),
            Rule::Exit,
            "a tail call loses a callee-saved register",
        )?;
        return Ok(Transfer::Leaves { spared: !0 });
    }
    require(
        perform::is_copy(machine, emitted),
        Rule::Control,
        "the program does not return here",
    )?;
    match state.regs[RAX].index() {
        _ if !state.has_told => Ok(LEAVES),
        Some(index) if state.regs[RAX].names.is(RAX) && state.point.clone.is_some() => {
            Ok(Transfer::ReturnsIndex(index.without_null()))
        }
        _ => breach(Rule::Exit, "it says that its result is an index"),
    }
}

fn call(
    machine: &mut Machine,
    emitted: &Instruction,
    recovery: Option<&Recovery>,
) -> Verdict<Transfer> {
    let original = machine.current()?;
    require(
        original.kind == Kind::Call,
        Rule::Control,
        "the program makes no call here",
    )?;
    require(
        machine.state.has(1 << RSP),
        Rule::Exit,
        "the stack pointer is not the program's",
    )?;
    let Some(recovery) = recovery else {
        return breach(Rule::Snapshot, "a call has no snapshot");
    };
    let state = &mut *machine.state;
    // A call over one byte only makes room for the original's return address.
    if emitted.target() == Some(emitted.end + 1)
        && machine.subject.number(emitted.end, 1) == Some(0xcc)
    {
        (state.step.has_pushed, state.step.frame) = (true, [None; 3]);
        return Ok(Transfer::Within(Some(emitted.end + 1), Vec::new()));
    }
    let mut after = Box::new(State::at(state.point.moved_to(original.instruction.end)));
    for reg in members(CALLEE_SAVED) {
        after.regs[reg] = state.regs[reg];
        after.regs[reg].names.forget(CALLER_SAVED);
    }
    (after.callers, after.step.is_over) = (state.callers, true);

    let Some(entry) = emitted
        .target()
        .filter(|&it| machine.subject.has_code_at(it))
    else {
        let is_leaf = original.import.is_some() && !original.allocates();
        let is_right = is_leaf && perform::is_copy(machine, emitted);
        require(
            is_right,
            Rule::Control,
            "it calls something that may look at its return address",
        )?;
        return Ok(Transfer::CallsImport { after });
    };
    let Some(function) = original.instruction.target().or(state.step.destination) else {
        return breach(Rule::Control, "the call's destination is unchecked");
    };
    let mut callee = Box::new(State {
        point: Point::entry_of(function),
        step: Step {
            is_over: true,
            ..Step::default()
        },
        ..state.clone()
    });
    callee.values().for_each(|it| it.names.forget(0));
    for reg in members(CALLEE_SAVED) {
        callee.regs[reg] = Value::of(reg);
        callee.callers |= Regs::from(recovery.indices[reg] != Recovery::NO_INDEX) << reg;
    }
    Ok(Transfer::CallsClone {
        entry,
        callee,
        after,
    })
}
