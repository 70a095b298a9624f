//! The path that is being emitted: its instruction, and what its registers hold.
//!
//! Whatever changes that state emits the code that makes it so, and so the two stay in step.

mod pointers;
mod records;
mod registers;

use std::collections::{BTreeMap, VecDeque};

use dynasmrt::DynamicLabel;
use lifter::x86::{Reg, Regs};

use super::inputs::Inputs;
use crate::descriptors::PoolId;
use crate::graph::{CloneId, Live, Node, NodeId};
use crate::options::{Pass, Tier};
use crate::output::{Assembler, Recovery, Trap};
use crate::version::{State, Trail, Versions};
pub use records::Record;

/// How emission goes on.
#[derive(Clone, Copy)]
#[must_use]
pub enum Path {
    /// To the following instruction.
    Continues,
    Goes(NodeId),
    /// Nothing of the instruction has been done, and it starts again in the present state.
    Restarts,
    /// The same, but it is left to the runtime, which has the exceptions.
    MeetsException,
    /// In a jump or a trap.
    Ended,
}

type Task = Box<dyn FnOnce(&mut Machine) -> Path>;

/// A path that starts at `label` with `task`, and the circumstances that it starts in.
struct Pending {
    label: DynamicLabel,
    node: NodeId,
    state: State,
    pinned: Regs,
    trail: Trail,
    task: Task,
}

/// The pool that each clone may return an index into, and whether that may be an outlier.
#[derive(Default)]
pub struct Results {
    /// What callers expect, and what clones have had.
    pub expected: Vec<(CloneId, PoolId, bool)>,
    pub seen: Vec<(CloneId, PoolId, bool)>,
    /// A clone calls the runtime. A signal's handler may run in there, and then the clone carries on
    /// with its caller's return address restored.
    pub are_unsafe: bool,
}

pub struct Machine<'a> {
    pub node: &'a Node,
    pub state: State,
    /// Registers that the current instruction or its translation is using.
    pub pinned: Regs,
    pub trail: Trail,

    // These outlast the path.
    pub inputs: Inputs<'a>,
    pub versions: Versions,
    /// Where each instruction that has met an exception goes with it.
    pub exceptions: BTreeMap<NodeId, DynamicLabel>,
    /// The paths still to emit. The latest likely one comes first, which keeps a branch's arms together.
    likely: Vec<Pending>,
    unlikely: VecDeque<Pending>,
    /// The hot section has ended.
    pub is_cold: bool,
    pub results: Results,
    pub out: Assembler,
}

impl<'a> Machine<'a> {
    pub fn new(inputs: Inputs<'a>, origin: u64) -> Self {
        Self {
            node: inputs.node(0),
            state: State::default(),
            pinned: 0,
            trail: Trail::default(),
            versions: Versions::new(inputs.flow.nodes.len(), inputs.program.tier()),
            exceptions: BTreeMap::new(),
            likely: Vec::new(),
            unlikely: VecDeque::new(),
            is_cold: false,
            results: Results::default(),
            out: Assembler::new(origin, inputs.options.scratch),
            inputs,
        }
    }

    pub fn has(&self, pass: Pass) -> bool {
        self.inputs.options.has(pass)
    }

    pub fn tier(&self) -> Tier {
        self.inputs.program.tier()
    }

    pub fn stride(&self, pool: PoolId) -> usize {
        self.inputs.program.stride(pool)
    }

    /// What is live at the following instruction.
    pub fn after(&self) -> Live {
        (self.node.next).map_or(Live::default(), |next| self.inputs.node(next).before)
    }

    fn pending(&mut self, trail: Trail, task: Task) -> (DynamicLabel, Pending) {
        let pending = Pending {
            label: self.out.label(),
            node: self.node.id,
            state: self.state,
            pinned: self.pinned,
            trail,
            task,
        };
        (pending.label, pending)
    }

    /// A label in the cold section, where `task` carries on from the present state.
    pub fn cold(&mut self, task: impl FnOnce(&mut Machine) -> Path + 'static) -> DynamicLabel {
        let (label, pending) = self.pending(Trail::default(), Box::new(task));
        self.unlikely.push_back(pending);
        label
    }

    /// Like [`Self::cold`], for a path that is as likely as the present one.
    pub fn later(&mut self, task: impl FnOnce(&mut Machine) -> Path + 'static) -> DynamicLabel {
        let (label, pending) = self.pending(self.trail.clone(), Box::new(task));
        self.likely.push(pending);
        label
    }

    /// Starts the next path of the present section that was put off.
    pub fn resume(&mut self) -> Option<Path> {
        let path = (self.likely.pop()).or_else(|| self.unlikely.pop_front_if(|_| self.is_cold))?;
        self.out.dynamic_label(path.label);
        self.node = self.inputs.node(path.node);
        (self.state, self.pinned, self.trail) = (path.state, path.pinned, path.trail);
        Some((path.task)(self))
    }

    /// Where to go for the instruction `target` in the present state.
    pub fn label_of(&mut self, target: NodeId) -> DynamicLabel {
        self.state.trim(self.inputs.node(target).before);
        let known = self.versions.find(target, &self.state);
        known.unwrap_or_else(|| self.later(move |_| Path::Goes(target)))
    }

    fn recovery(&self) -> Recovery {
        let index = |reg| self.state.index_in(reg as Reg);
        Recovery {
            borrowed: self.state.borrowed,
            flags_saved: self.state.flags_saved,
            indices: std::array::from_fn(|reg| index(reg).unwrap_or(Recovery::NO_INDEX)),
        }
    }

    /// Records that the code can be left here for the start of the current instruction.
    pub fn snapshot(&mut self) {
        self.out.snapshot(self.node.id, self.recovery(), false);
    }

    /// A snapshot where a signal's handler may run.
    pub fn boundary(&mut self) {
        self.out.snapshot(self.node.id, self.recovery(), true);
    }

    pub fn trap(&mut self, trap: Trap) -> Path {
        self.snapshot();
        self.out.trap(trap);
        Path::Ended
    }
}
