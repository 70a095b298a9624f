//! Finds a region's graph: what can be reached from its entries, and which callees get clones.

use std::cell::OnceCell;

use iced_x86::RflagsBits;
use lifter::x86::{ALL_FLAGS, Control, Step, Walk};

use super::{CloneId, Cloned, Flow, Inlined, Live, Node, NodeId, loops};
use crate::declined::Declined;
use crate::options::{Options, Pass, Tier};
use crate::program::callees::{self, Callee, Callees, Closed};
use crate::program::{Destinations, Program};

/// The most instructions in a region's graph; code beyond them gets regions of its own.
fn budget(tier: Tier) -> usize {
    match tier {
        Tier::Cold | Tier::Warm => 20,
        Tier::Hot => 96,
        Tier::Full => 600,
    }
}

/// How far a path is followed beyond its last access. Code with none would only be copied.
fn reach(tier: Tier) -> usize {
    match tier {
        Tier::Cold | Tier::Warm => 12,
        Tier::Hot => 20,
        Tier::Full => usize::MAX,
    }
}

const CLONE_BUDGET: usize = 2000;
/// A callee this simple is cloned even if it touches no pool, to save leaving the region.
const FEW_ACCESSES: usize = 8;
/// A jump table with more targets would take the budget from the code around it.
const MAX_CASES: usize = 32;
/// No convention returns parity or the auxiliary carry, and an index has its own parity.
const RETURNED_FLAGS: u32 = ALL_FLAGS & !(RflagsBits::PF | RflagsBits::AF);

pub fn discover(program: &dyn Program, entries: &[u64], options: &Options) -> Flow {
    let own_callees = Callees::default();
    let explore = |may_check| {
        let explorer = Explorer {
            program,
            options,
            callees: program.callees().unwrap_or(&own_callees),
            may_check,
            walk: Walk::new(|clone| clone.map_or(0, |clone| clone + 1)),
            room: [budget(program.tier()), CLONE_BUDGET],
            idle: Vec::new(),
            clones: Vec::new(),
            leaves_a_clone: false,
        };
        explorer.run(entries)
    };
    let (mut flow, leaves_a_clone) =
        explore(options.has(Pass::IndirectCalls) && options.has(Pass::Clones));
    // The original of a clone would make its indirect calls unchecked.
    if leaves_a_clone && flow.nodes.iter().any(|node| node.is_checked) {
        flow = explore(false).0;
    }
    flow.find_liveness();
    loops::mark(&mut flow.nodes, &flow.entries);
    flow
}

struct Explorer<'a> {
    program: &'a dyn Program,
    options: &'a Options,
    callees: &'a Callees,
    may_check: bool,
    /// Each path has the clone that it is in. The numbers of its places are those of the nodes.
    walk: Walk<Option<CloneId>>,
    /// What is left of the budgets outside clones and in them.
    room: [usize; 2],
    /// By node, the instructions since the last access on the first path to it.
    idle: Vec<usize>,
    clones: Vec<Cloned>,
    /// Some clone goes on in code that may call anything.
    leaves_a_clone: bool,
}

impl Explorer<'_> {
    fn run(mut self, entries: &[u64]) -> (Flow, bool) {
        let start = |&entry| self.walk.later(entry, None);
        let entries = entries.iter().map(start).collect();
        let mut nodes = Vec::with_capacity(self.room[0].min(150));
        while let Some((step, clone)) = self.walk.step(self.program) {
            self.idle.resize(self.idle.len().max(nodes.len() + 1), 0);
            let node = self.node(nodes.len(), step, clone);
            let idle = if node.touches {
                0
            } else {
                self.idle[node.id] + 1
            };
            let known = node.next.max(node.target).map_or(0, |id| id + 1);
            self.idle.resize(self.idle.len().max(known), idle);
            nodes.push(node);
        }
        let flow = Flow {
            entries,
            nodes,
            clones: self.clones,
        };
        (flow, self.leaves_a_clone)
    }

    /// The entry of the clone of the function at `address`.
    fn visit_clone(&mut self, address: u64, callee: &Closed) -> NodeId {
        let known = self.clones.iter().position(|it| it.address == address);
        let clone = known.unwrap_or_else(|| {
            self.clones.push(Cloned {
                address,
                written: callee.written,
                result_is_used: false,
            });
            self.clones.len() - 1
        });
        self.walk.later(address, Some(clone))
    }

    fn has_fact(&self, address: u64) -> bool {
        let targets = self.program.fact(address).map(|fact| &fact.targets);
        (targets.into_iter().flatten()).any(|it| self.program.compressed(it.pool).is_some())
    }

    fn is_worth_cloning(&self, callee: &Closed) -> bool {
        match callee.indirect_calls {
            0 => {
                callee.accesses.len() <= FEW_ACCESSES
                    || callee.accesses.iter().any(|&access| self.has_fact(access))
            }
            _ => self.may_check && callee.seen_calls > 0,
        }
    }

    fn node(&mut self, id: NodeId, step: Step, clone: Option<CloneId>) -> Node {
        let (address, instruction) = (step.instruction.ip(), step.instruction);
        let (mut effects, room) = (step.effects, &mut self.room[usize::from(clone.is_some())]);
        let mut declined = (effects.control == Control::Stop).then_some(Declined::Immovable);
        let is_beyond = *room == 0 || self.idle[id] > reach(self.program.tier());
        if is_beyond && !self.program.is_patched(address) {
            (effects.control, effects.operand) = (Control::Stop, None);
            declined = declined.or(Some(Declined::TooLarge));
        }
        *room = room.saturating_sub(1);
        let control = effects.control;
        let mut node = Node {
            id,
            instruction,
            bytes: step.bytes,
            effects,
            next: None,
            target: None,
            cases: Vec::new(),
            is_checked: false,
            inlined: None,
            touches: control == Control::SystemCall
                || control != Control::Stop && self.has_fact(address),
            in_loop: false,
            lap: None,
            lap_uses: 0,
            is_join: false,
            is_head: false,
            clone,
            before: Live::default(),
            flags_after: 0,
            declined,
            outlook: OnceCell::new(),
        };
        if let Control::Next | Control::SystemCall | Control::Branch = control {
            node.next = Some(self.walk.later(instruction.next_ip(), clone));
        }
        match control {
            Control::Next | Control::SystemCall => {}
            Control::Jump | Control::Branch => {
                node.target = Some(self.walk.later(instruction.near_branch_target(), clone));
            }
            Control::Call | Control::IndirectJump if self.check(&mut node) => {}
            Control::Call => self.follow_call(&mut node),
            Control::IndirectJump => self.follow_jump(&mut node),
            Control::Return if self.program.returns_no_flags(address) => {}
            Control::Return => node.flags_after = RETURNED_FLAGS,
            Control::Stop => {
                node.flags_after = ALL_FLAGS;
                self.leaves_a_clone |= clone.is_some() && declined == Some(Declined::TooLarge);
            }
        }
        node
    }

    /// Makes `node` a checked call if it can be one, and says so. Outside a clone only a call that
    /// has been seen is worth it, and a tail call would gain nothing.
    fn check(&mut self, node: &mut Node) -> bool {
        let (is_call, in_clone) = (node.effects.control == Control::Call, node.clone.is_some());
        if !self.may_check || node.instruction.is_call_near() || !is_call && !in_clone {
            return false;
        }
        let known = callees::destinations(self.program, &node.instruction);
        let closed = |address| match self.callees.at(self.program, address) {
            Callee::Closed(callee) => Some((address, callee)),
            _ => None,
        };
        let Some(callees): Option<Vec<_>> = (known.addresses())
            .filter(|_| in_clone || matches!(known, Destinations::Seen(_)))
            .and_then(|addresses| addresses.into_iter().map(closed).collect())
        else {
            return false;
        };
        node.is_checked = true;
        node.next = is_call.then(|| self.walk.later(node.instruction.next_ip(), node.clone));
        for (address, callee) in callees {
            node.cases.push(match is_call {
                true => self.visit_clone(address, &callee),
                false => self.walk.later(address, node.clone),
            });
        }
        // A jump that has gone to functions follows the psABI.
        if !is_call && node.cases.is_empty() {
            node.flags_after = ALL_FLAGS;
        }
        true
    }

    fn follow_call(&mut self, node: &mut Node) {
        let (call, in_clone) = (&node.instruction, node.clone.is_some());
        // Finding out about a callee takes as long as emitting a small region.
        if !self.options.has(Pass::Clones) && !self.options.has(Pass::Allocation) {
            node.declined = Some(Declined::PassDisabled);
            node.flags_after = self.callees.flags_into(self.program, call);
            return;
        }
        let callee = self.callees.of(self.program, call);
        let inlined = Inlined::of(&callee, call.next_ip(), self.program, self.options);
        node.declined = match &callee {
            Callee::Open(why) => Some(*why),
            Callee::DeadEnd => Some(Declined::OpenImport),
            Callee::Allocates(_) if self.options.has(Pass::Allocation) => {
                inlined.is_none().then_some(Declined::UnknownSite)
            }
            Callee::Allocates(_) => Some(Declined::PassDisabled),
            _ if !self.options.has(Pass::Clones) => Some(Declined::PassDisabled),
            Callee::Closed(callee) if !in_clone && !self.is_worth_cloning(callee) => {
                Some(Declined::NotWorthCloning)
            }
            Callee::Closed(_) | Callee::Leaf | Callee::Frees(_) => None,
        };
        if node.declined.is_some() {
            node.flags_after = self.callees.flags_into(self.program, call);
            self.leaves_a_clone |= in_clone && !callee.is_harmless_import();
            return;
        }
        node.next = Some(self.walk.later(call.next_ip(), node.clone));
        node.inlined = inlined;
        if let Callee::Closed(callee) = callee {
            node.target = Some(self.visit_clone(call.near_branch_target(), &callee));
        }
    }

    /// An indirect jump: a tail call through the GOT, a switch, or one that nothing is known of.
    fn follow_jump(&mut self, node: &mut Node) {
        let (jump, address) = (&node.instruction, node.address());
        let is_import = callees::is_import(self.program, jump);
        let callee = is_import.then(|| self.callees.of(self.program, jump));
        self.leaves_a_clone |=
            node.clone.is_some() && !callee.as_ref().is_some_and(Callee::is_harmless_import);
        node.inlined = callee
            .and_then(|callee| Inlined::of(&callee, jump.next_ip(), self.program, self.options))
            .filter(|inlined| matches!(inlined, Inlined::Free(_)));
        node.flags_after = if is_import { 0 } else { ALL_FLAGS };
        let cases = (!node.touches && self.options.has(Pass::JumpTables))
            .then(|| self.program.cases(address))
            .filter(|cases| cases.len() <= MAX_CASES);
        for case in cases.into_iter().flatten() {
            node.cases.push(self.walk.later(case, node.clone));
        }
    }
}
