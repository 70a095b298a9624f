//! Follows every path through a region until its states settle, then asks whether anything that a
//! snapshot or an exit loses is live.

use crate::control::{self, Transfer};
use crate::decode::{Instruction, RAX, REGISTER_NAMES, Regs, decode_all, members};
use crate::effects::{CALLEE_SAVED, FLAG_NAMES, Flags};
use crate::flaw::{Breach, Flaw, Rule, Verdict, breach, require};
use crate::liveness::{Liveness, Point, Returns};
use crate::machine::Machine;
use crate::original::Program;
use crate::shared::Shared;
use crate::state::{AS_THEY_ARE, State};
use crate::subject::Subject;
use crate::value::{Form, Index, Value};
use crate::{arithmetic, perform, requests, routines};
use emitter::Recovery;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// An emitted instruction, and what the walk keeps for it.
struct Stop<'a> {
    instruction: Instruction,
    snapshot: Option<Snapshot<'a>>,
    /// Where there is more than one way in, the states that arrive are joined and kept.
    ways_in: u32,
    state: Option<Box<State>>,
}

#[derive(Clone, Copy)]
struct Snapshot<'a> {
    original: u64,
    recovery: &'a Recovery,
    is_boundary: bool,
}

/// Registers and flags that have to be dead.
struct Loss {
    rule: Rule,
    at: u64,
    point: Point,
    regs: Regs,
    flags: Flags,
}

#[derive(Default)]
struct Cloned {
    /// The index that it may return.
    result: Option<Index>,
    /// By return address, each caller's state after the call.
    callers: FxHashMap<u64, Box<State>>,
}

struct Walk<'a> {
    subject: &'a Subject<'a>,
    program: &'a Program,
    stops: Vec<Stop<'a>>,
    starts: Vec<u64>,
    /// Joins whose state has changed, and other places that have been reached.
    pending: BTreeSet<usize>,
    reached: Vec<(usize, Box<State>)>,
    clones: FxHashMap<u64, Cloned>,
    losses: Vec<Loss>,
}

/// Returns how many instructions the region has, or `None` if it copies one that capstone lacks.
pub fn check(subject: &Subject) -> Result<Option<usize>, Flaw> {
    let program = Program::of(subject);
    let mut walk = Walk {
        subject,
        program: &program,
        stops: Vec::new(),
        starts: Vec::new(),
        pending: BTreeSet::new(),
        reached: Vec::new(),
        clones: FxHashMap::default(),
        losses: Vec::new(),
    };
    match walk.read_code() {
        Err(_) if program.has_gaps(subject) => return Ok(None),
        read => read?,
    }
    walk.read_snapshots()?;
    for (&address, &offset) in subject.entries.iter().zip(&subject.region.entries) {
        let (at, mut state) = (
            subject.origin + offset as u64,
            Box::new(State::at(Point {
                address,
                clone: None,
            })),
        );
        state.step.is_over = true;
        walk.go_to(at, state).map_err(|it| it.at(at, address))?;
    }
    while let Some((position, mut state)) = walk.next_line() {
        // A register that was lost earlier is the likely cause of any other flaw.
        walk.run(position, &mut state)
            .or_else(|flaw| walk.judge_losses().and(Err(flaw)))?;
    }
    walk.judge_losses()?;
    Ok(Some(walk.stops.len()))
}

impl<'a> Walk<'a> {
    fn read_code(&mut self) -> Result<(), Flaw> {
        let subject = self.subject;
        for part in subject.parts.clone() {
            let (bytes, mut end) = (subject.bytes(part.clone()).unwrap_or(&[]), part.start);
            self.stops.reserve(bytes.len() / 4);
            for instruction in decode_all(bytes, part.start) {
                end = instruction.end;
                self.stops.push(Stop {
                    instruction,
                    snapshot: None,
                    ways_in: 0,
                    state: None,
                });
            }
            require(end == part.end, Rule::Control, "it does not decode")
                .map_err(|it| it.at(end, 0))?;
        }
        self.starts = self.stops.iter().map(|it| it.instruction.address).collect();
        let entries = subject
            .region
            .entries
            .iter()
            .map(|&it| subject.origin + it as u64);
        let targets = self.stops.iter().filter_map(|it| it.instruction.target());
        let targets: Vec<usize> = targets
            .chain(entries)
            .filter_map(|it| self.position(it))
            .collect();
        targets
            .into_iter()
            .for_each(|it| self.stops[it].ways_in += 1);
        for position in 1..self.stops.len() {
            let runs_on = !matches!(
                self.stops[position - 1].instruction.name,
                "jmp" | "ret" | "hlt"
            );
            self.stops[position].ways_in += u32::from(runs_on);
        }
        Ok(())
    }

    fn read_snapshots(&mut self) -> Result<(), Flaw> {
        let (subject, region) = (self.subject, self.subject.region);
        let is_sorted = region.snapshots.is_sorted_by(|a, b| a.offset < b.offset);
        require(is_sorted, Rule::Snapshot, "they are out of order")
            .map_err(|it| it.at(subject.origin, 0))?;
        for snapshot in &region.snapshots {
            let at = subject.origin + u64::from(snapshot.offset);
            let original = region.addresses[usize::from(snapshot.address)];
            let position = self.find(at).map_err(|it| it.at(at, original))?;
            self.stops[position].snapshot = Some(Snapshot {
                original,
                recovery: &region.recoveries[usize::from(snapshot.recovery)],
                is_boundary: snapshot.boundary,
            });
        }
        Ok(())
    }

    fn position(&self, address: u64) -> Option<usize> {
        self.starts.binary_search(&address).ok()
    }

    fn find(&self, address: u64) -> Verdict<usize> {
        let missing = || breach(Rule::Control, "no instruction of the region starts there");
        self.position(address).map_or_else(missing, Ok)
    }

    fn machine<'m>(&self, state: &'m mut State, position: usize) -> Machine<'m>
    where
        'a: 'm,
    {
        Machine {
            subject: self.subject,
            original: self
                .program
                .at(state.point.address)
                .filter(|_| !state.step.is_over),
            may_fault: self.stops[position].snapshot.is_some(),
            state,
        }
    }

    /// Starts the next original instruction, if `position` is a boundary.
    fn arrive(&self, position: usize, state: &mut State) -> Verdict {
        let Some(snapshot) = self.stops[position].snapshot.filter(|it| it.is_boundary) else {
            return Ok(());
        };
        perform::conclude(&mut self.machine(state, position))?;
        let follows = self
            .program
            .leads_to(state.point.address, snapshot.original);
        require(
            follows,
            Rule::Control,
            "the next boundary is not the next instruction's",
        )?;
        require(
            !state.has_told,
            Rule::Exit,
            "a result may be an index, and nobody has asked",
        )?;
        state.point.address = snapshot.original;
        state.start(snapshot.recovery);
        Ok(())
    }

    fn go_to(&mut self, address: u64, mut state: Box<State>) -> Verdict {
        let position = self.find(address)?;
        if self.enter(position, &mut state)? {
            self.reached.push((position, state));
        }
        Ok(())
    }

    /// Says whether the path goes on by itself. At a join it becomes part of that join's state.
    fn enter(&mut self, position: usize, state: &mut State) -> Verdict<bool> {
        self.arrive(position, state)?;
        let stop = &mut self.stops[position];
        let has_changed = match &mut stop.state {
            _ if stop.ways_in == 1 => return Ok(true),
            Some(known) => {
                require(
                    known.point == state.point,
                    Rule::Control,
                    "two instructions share code",
                )?;
                known.absorb(state)
            }
            None => stop.state.replace(Box::new(state.clone())).is_none(),
        };
        if has_changed {
            self.pending.insert(position);
        }
        Ok(false)
    }

    fn next_line(&mut self) -> Option<(usize, Box<State>)> {
        self.reached.pop().or_else(|| {
            let position = self.pending.pop_first()?;
            Some((position, self.stops[position].state.clone()?))
        })
    }

    /// Follows one path to its end or to a join.
    fn run(&mut self, mut position: usize, state: &mut State) -> Result<(), Flaw> {
        loop {
            let (at, original) = (self.starts[position], state.point.address);
            match self
                .step(position, state)
                .map_err(|it| it.at(at, original))?
            {
                Some(next) => position = next,
                None => return Ok(()),
            }
        }
    }

    fn step(&mut self, position: usize, state: &mut State) -> Verdict<Option<usize>> {
        let next = match self.execute(position, state)? {
            Some(address) if self.starts.get(position + 1) == Some(&address) => position + 1,
            Some(address) => self.find(address)?,
            None => return Ok(None),
        };
        Ok(self.enter(next, state)?.then_some(next))
    }

    /// Says where `state` goes on.
    fn execute(&mut self, position: usize, state: &mut State) -> Verdict<Option<u64>> {
        let (subject, snapshot) = (self.subject, self.stops[position].snapshot);
        let (at, end) = (
            self.stops[position].instruction.address,
            self.stops[position].instruction.end,
        );
        if let Some(snapshot) = snapshot {
            let is_here = snapshot.original == state.point.address;
            require(
                is_here,
                Rule::Snapshot,
                "the snapshot is another instruction's",
            )?;
            require(
                !state.step.is_committed,
                Rule::Order,
                "the instruction may start again after its store",
            )?;
            self.note(Rule::Snapshot, at, state, snapshot.recovery, 0);
        }
        if let Some(reg) = self.stops[position].instruction.sets_low_byte()
            && let Some(original) = self.machine(state, position).original
            && original.instruction.name == self.stops[position].instruction.name
            && original.instruction.sets_low_byte() == Some(reg)
            && snapshot.is_some()
            && !state.has(1 << reg)
        {
            // The rest of the register is as good as the program's, if it is dead.
            let (rule, point, regs) = (Rule::Value, state.point, 1 << reg);
            self.losses.push(Loss {
                rule,
                at,
                point,
                regs,
                flags: 0,
            });
            state.regs[reg] = Value::of(reg);
        }
        let instruction = &self.stops[position].instruction;
        let callee = (instruction.name == "call")
            .then(|| instruction.memory())
            .flatten();
        if callee.is_some_and(|it| Shared::at(&it.1, subject) == Some(Shared::Helper)) {
            requests::enter(&mut self.machine(state, position))?;
            self.note(Rule::Exit, at, state, &AS_THEY_ARE, 0);
            requests::serve(&mut self.machine(state, position))?;
        } else if instruction.name == "hlt" {
            let mut traps = subject.region.traps.iter();
            let trap = traps.find(|it| subject.origin + u64::from(it.0) == at);
            return requests::trap(&self.machine(state, position), trap.map(|it| it.1))
                .map(|()| None);
        } else if !routines::attempt(&mut self.machine(state, position), instruction)? {
            let machine = &mut self.machine(state, position);
            if let Some(transfer) =
                control::transfer(machine, instruction, snapshot.map(|it| it.recovery))?
            {
                return self.follow(transfer, at, end, state);
            }
            if !perform::attempt(machine, instruction)? {
                arithmetic::execute(machine, instruction)?;
            }
        }
        Ok(Some(end))
    }

    fn follow(
        &mut self,
        transfer: Transfer,
        at: u64,
        end: u64,
        state: &State,
    ) -> Verdict<Option<u64>> {
        match transfer {
            Transfer::Within(next, others) => {
                for (address, state) in others {
                    self.go_to(address, state)?;
                }
                return Ok(next);
            }
            Transfer::Leaves { spared } => self.note(Rule::Exit, at, state, &AS_THEY_ARE, spared),
            Transfer::ReturnsIndex(index) => {
                self.note(Rule::Exit, at, state, &AS_THEY_ARE, 1 << RAX);
                let function = state.point.clone.expect("only a clone returns an index");
                let clone = self.clones.entry(function).or_default();
                let Some(result) = clone.result.unwrap_or(index).join(index) else {
                    return breach(Rule::Exit, "a clone returns indices into two pools");
                };
                if clone.result.replace(result) != Some(result) {
                    for (address, after) in clone.callers.clone() {
                        self.return_to(address, after, Some(result))?;
                    }
                }
            }
            Transfer::CallsImport { after } => {
                self.note(Rule::Exit, at, state, &AS_THEY_ARE, CALLEE_SAVED);
                self.return_to(end, after, None)?;
            }
            Transfer::CallsClone {
                entry,
                callee,
                after,
            } => {
                let clone = self.clones.entry(callee.point.address).or_default();
                clone.callers.insert(end, after.clone());
                let result = clone.result;
                self.go_to(entry, callee)?;
                self.return_to(end, after, result)?;
            }
        }
        Ok(None)
    }

    /// The runtime turns a return address into its snapshot's, so that must be the original's.
    fn return_to(&mut self, address: u64, mut after: Box<State>, result: Option<Index>) -> Verdict {
        let snapshot = self.stops[self.find(address)?].snapshot;
        let is_named = snapshot.is_some_and(|it| it.original == after.point.address);
        require(
            is_named,
            Rule::Snapshot,
            "a return address has no snapshot of its own",
        )?;
        if let Some(index) = result {
            (after.regs[RAX].form, after.has_told) = (Form::Returned(index), true);
        }
        self.go_to(address, after)
    }

    fn note(&mut self, rule: Rule, at: u64, state: &State, recovery: &Recovery, spared: Regs) {
        let (regs, flags) = state.lost(recovery);
        let (regs, point) = (regs & !spared, state.point);
        if regs != 0 || flags != 0 {
            self.losses.push(Loss {
                rule,
                at,
                point,
                regs,
                flags,
            });
        }
    }

    fn judge_losses(&self) -> Result<(), Flaw> {
        let points = |clone: &Cloned| clone.callers.values().map(|it| it.point).collect();
        let returns: Returns = self
            .clones
            .iter()
            .map(|(&function, it)| (function, points(it)))
            .collect();
        let wanted = self.losses.iter().map(|it| it.point);
        let liveness = Liveness::find(self.subject, self.program, &returns, wanted);
        for loss in &self.losses {
            let live = liveness.at(loss.point);
            let regs = members(loss.regs & live.regs).map(|it| REGISTER_NAMES[it]);
            let flags = members((loss.flags & live.flags).into()).map(|it| FLAG_NAMES[it]);
            let names: Vec<&str> = regs.chain(flags).collect();
            if !names.is_empty() {
                let how = format!("the program still needs {}", names.join(", "));
                return Err(Breach(loss.rule, how).at(loss.at, loss.point.address));
            }
        }
        Ok(())
    }
}
