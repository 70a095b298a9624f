//! A function's control-flow graph, over machine code.
//!
//! The graph holds whatever is reachable from the entry without a call. A jump to the start of
//! another function is a tail call; a jump anywhere else is followed, which takes in `.cold` parts.
//! Calls do not end blocks, unless they never return. Exception landing pads are not reachable.

use std::ops::Range;

use iced_x86::{Code, Instruction, Mnemonic, Register};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Program;
use crate::model;
use crate::x86::{Control, jump_table};

pub use super::callee::Callee;

/// How control leaves a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit<'a> {
    /// To the only successor, by a jump or by running into it.
    Jump,
    /// To the first successor if the condition holds, else to the second.
    Branch,
    /// To one of a jump table's targets. The block is empty, and shared by all the jumps through
    /// the table, so that a threaded interpreter has as many edges as handlers, not their square.
    Switch,
    Return,
    /// A direct tail call is an empty block, since it may be one arm of a branch.
    TailCall(Callee<'a>),
    /// A trap, a call that never returns, or bytes that are not code.
    Stop,
}

#[derive(Clone, Debug)]
pub struct Block<'a> {
    pub code: Range<u64>,
    pub exit: Exit<'a>,
    pub successors: Vec<u32>,
}

/// Blocks in reverse postorder. The first is empty and has no predecessor.
#[derive(Clone, Debug, Default)]
pub struct Cfg<'a> {
    pub blocks: Vec<Block<'a>>,
}

/// A block's identity while the graph is being found.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Label {
    Entry,
    Code(u64),
    Table(u64),
    TailCall(u64),
    Nowhere(u64),
}

/// One instruction that the search has reached.
struct Step<'a> {
    next: u64,
    /// The instruction before this one, on one path from the entry.
    previous: Option<u64>,
    /// Set if the instruction ends its block.
    end: Option<(Exit<'a>, Vec<Label>)>,
}

/// The search for one function's code, and what it meets on the way.
pub(crate) struct Search<'p, 'a> {
    program: &'p Program<'a>,
    entry: u64,
    steps: FxHashMap<u64, Step<'a>>,
    leaders: FxHashSet<u64>,
    tables: FxHashMap<u64, Vec<Label>>,
    /// The blocks that are waiting to be walked, each with the instruction that leads to it.
    pending: Vec<(u64, Option<u64>)>,
    /// Functions that this one calls or tail-calls.
    pub callees: Vec<u64>,
    /// Code addresses that it computes.
    pub taken: Vec<u64>,
    /// Whether it can reach code whose register use is unknown.
    pub calls_unknown: bool,
    pub returns: bool,
}

impl<'p, 'a> Search<'p, 'a> {
    pub fn from_entry(program: &'p Program<'a>, entry: u64) -> Self {
        let mut search = Search {
            program,
            entry,
            steps: FxHashMap::default(),
            leaders: FxHashSet::from_iter([entry]),
            tables: FxHashMap::default(),
            pending: vec![(entry, None)],
            callees: Vec::new(),
            taken: Vec::new(),
            calls_unknown: false,
            returns: false,
        };
        while let Some((start, previous)) = search.pending.pop() {
            search.run(start, previous);
        }
        search
    }

    pub fn instruction_count(&self) -> usize {
        self.steps.len()
    }

    /// Follows straight-line code from `start` to the end of its block.
    fn run(&mut self, start: u64, mut previous: Option<u64>) {
        let mut decoder = self.program.decoder(start);
        let limit = self.program.end_of_code(start);
        loop {
            let at = decoder.ip();
            if self.steps.contains_key(&at) {
                self.leaders.insert(at);
                return;
            }
            let instruction = decoder.decode();
            let next = instruction.next_ip().max(at + 1);
            self.taken.extend(self.program.code_taken(&instruction));
            let end = self.end_of_block(&instruction, previous).or_else(|| {
                // Compilers put nothing after a call that they know never returns.
                let is_call = instruction.mnemonic() == Mnemonic::Call;
                (next >= limit).then(|| match is_call {
                    true => (Exit::Stop, Vec::new()),
                    false => (Exit::Jump, vec![self.label(next)]),
                })
            });
            if let Some((_, labels)) = &end {
                self.reach(labels, at);
            }
            let ended = end.is_some();
            let step = Step {
                next,
                previous,
                end,
            };
            self.steps.insert(at, step);
            if ended {
                return;
            }
            previous = Some(at);
        }
    }

    fn reach(&mut self, labels: &[Label], from: u64) {
        for label in labels {
            if let Label::Code(target) = *label {
                self.leaders.insert(target);
                self.pending.push((target, Some(from)));
            }
        }
    }

    fn end_of_block(
        &mut self,
        instruction: &Instruction,
        previous: Option<u64>,
    ) -> Option<(Exit<'a>, Vec<Label>)> {
        let target = instruction.near_branch_target();
        let stop = Some((Exit::Stop, Vec::new()));
        match Control::of(instruction) {
            Control::Call => {
                let callee = self.program.callee(instruction);
                if self.note_call(callee) && !self.exits_with_status(callee, previous) {
                    return None;
                }
                stop
            }
            Control::Jump => Some((Exit::Jump, vec![self.label(target)])),
            Control::Branch => {
                let labels = vec![self.label(target), self.label(instruction.next_ip())];
                Some((Exit::Branch, labels))
            }
            Control::IndirectJump => {
                let callee = self.program.callee(instruction);
                if callee == Callee::Indirect
                    && let Some(table) = self.find_table(instruction, previous)
                {
                    return Some((Exit::Jump, vec![Label::Table(table)]));
                }
                self.returns |= self.note_call(callee);
                Some((Exit::TailCall(callee), Vec::new()))
            }
            Control::Return => {
                self.returns = true;
                Some((Exit::Return, Vec::new()))
            }
            Control::Stop => stop,
            Control::Next | Control::SystemCall => None,
        }
    }

    /// Records a call, and says whether it can return.
    fn note_call(&mut self, callee: Callee<'a>) -> bool {
        match callee {
            Callee::Function(address) => self.callees.push(address),
            _ => self.calls_unknown = true,
        }
        self.program.returns(callee)
    }

    /// Whether this is `error(1, ...)`, after which glibc's headers tell the compiler to stop.
    fn exits_with_status(&self, callee: Callee, previous: Option<u64>) -> bool {
        (self.program.name(callee)).is_some_and(model::exits_on_status)
            && (self.path_back(previous).take(12))
                .take_while(|it| Control::of(it) == Control::Next)
                .find(|it| it.op0_register().full_register() == Register::RDI)
                .is_some_and(|it| it.code() == Code::Mov_r32_imm32 && it.immediate32() != 0)
    }

    fn label(&mut self, target: u64) -> Label {
        if !self.program.image().is_code(target) {
            return Label::Nowhere(target);
        }
        match self.program.callee_at(target) {
            Callee::Function(address) if address == self.entry => Label::Code(address),
            Callee::Function(address) if address == target && !self.program.is_entry(target) => {
                Label::Code(target)
            }
            callee => {
                self.returns |= self.note_call(callee);
                Label::TailCall(target)
            }
        }
    }

    /// The instructions of one path from the entry, latest first.
    fn path_back(&self, from: Option<u64>) -> impl Iterator<Item = Instruction> + Clone {
        std::iter::successors(from, |at| self.steps.get(at)?.previous)
            .map(|at| self.program.decoder(at).decode())
    }

    fn find_table(&mut self, jump: &Instruction, previous: Option<u64>) -> Option<u64> {
        let table = jump_table::find(jump, self.path_back(previous))?;
        if !self.tables.contains_key(&table.address) {
            let targets = self.program.cases(&table, jump.ip(), self.entry);
            let cases: Vec<_> = targets.into_iter().map(Label::Code).collect();
            self.reach(&cases, jump.ip());
            self.tables.insert(table.address, cases);
        }
        (!self.tables[&table.address].is_empty()).then_some(table.address)
    }

    /// Cuts the code into blocks.
    pub fn to_cfg(&self) -> Cfg<'a> {
        // A depth-first search with its own stack, since a function can have 50,000 blocks.
        let mut postorder = Vec::new();
        let mut seen = FxHashSet::default();
        let mut stack = vec![(Label::Entry, self.block(Label::Entry), 0)];
        while let Some((_, (_, _, successors), visited)) = stack.last_mut() {
            let Some(&successor) = successors.get(*visited) else {
                postorder.extend(stack.pop());
                continue;
            };
            *visited += 1;
            if seen.insert(successor) {
                stack.push((successor, self.block(successor), 0));
            }
        }
        let order = || postorder.iter().rev();
        let index: FxHashMap<Label, u32> = order().map(|it| it.0).zip(0..).collect();
        let blocks = order().map(|(_, (code, exit, successors), _)| Block {
            code: code.clone(),
            exit: *exit,
            successors: successors.iter().map(|label| index[label]).collect(),
        });
        Cfg {
            blocks: blocks.collect(),
        }
    }

    fn block(&self, label: Label) -> (Range<u64>, Exit<'a>, Vec<Label>) {
        let entry = self.entry;
        match label {
            Label::Entry => (entry..entry, Exit::Jump, vec![Label::Code(entry)]),
            Label::Nowhere(at) => (at..at, Exit::Stop, Vec::new()),
            Label::Table(at) => (at..at, Exit::Switch, self.tables[&at].clone()),
            Label::TailCall(at) => {
                let exit = Exit::TailCall(self.program.callee_at(at));
                (at..at, exit, Vec::new())
            }
            Label::Code(start) => {
                let mut step = &self.steps[&start];
                while step.end.is_none() && !self.leaders.contains(&step.next) {
                    step = &self.steps[&step.next];
                }
                let runs_on = || (Exit::Jump, vec![Label::Code(step.next)]);
                let (exit, successors) = step.end.clone().unwrap_or_else(runs_on);
                (start..step.next, exit, successors)
            }
        }
    }
}
