//! Finds a region's graph: what can be reached from its entries, and which callees get clones.

use iced_x86::{Instruction, InstructionInfoFactory, RflagsBits};
use rustc_hash::FxHashMap;

use crate::allocation::Inlined;
use crate::callees::{Callee, Callees, Closed, destinations};
use crate::effects::{ALL_FLAGS, Control, Effects, can_emit};
use crate::flow::{CloneId, Cloned, Flow, Node, NodeId, PEEK, decode};
use crate::liveness::Live;
use crate::{Destinations, Options, Pass, Program};

/// The most instructions in a region's graph; code beyond them gets regions of its own.
const BUDGET: usize = 600;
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
            factory: InstructionInfoFactory::new(),
            places: Vec::new(),
            ids: FxHashMap::default(),
            room: [BUDGET, CLONE_BUDGET],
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
    crate::loops::mark(&mut flow.nodes, entries.len());
    flow
}

/// An instruction's address, and the clone that it is in.
type Place = (u64, Option<CloneId>);

struct Explorer<'a> {
    program: &'a dyn Program,
    options: &'a Options,
    callees: &'a Callees,
    may_check: bool,
    factory: InstructionInfoFactory,
    /// Of each node, whether it has been made yet or not.
    places: Vec<Place>,
    ids: FxHashMap<Place, NodeId>,
    /// What is left of the budgets outside clones and in them.
    room: [usize; 2],
    clones: Vec<Cloned>,
    /// Some clone goes on in code that may call anything.
    leaves_a_clone: bool,
}

impl Explorer<'_> {
    fn run(mut self, entries: &[u64]) -> (Flow, bool) {
        self.places = entries.iter().map(|&entry| (entry, None)).collect();
        self.ids = self.places.iter().copied().zip(0..).collect();
        let mut nodes = Vec::new();
        while let Some(&place) = self.places.get(nodes.len()) {
            nodes.push(self.node(place));
        }
        let clones = self.clones;
        (Flow { nodes, clones }, self.leaves_a_clone)
    }

    fn visit(&mut self, address: u64, clone: Option<CloneId>) -> NodeId {
        *self.ids.entry((address, clone)).or_insert_with(|| {
            self.places.push((address, clone));
            self.places.len() - 1
        })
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
        self.visit(address, Some(clone))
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

    fn node(&mut self, (address, clone): Place) -> Node {
        let (instruction, bytes) = decode(self.program, address);
        let mut effects = Effects::of(&instruction, &mut self.factory);
        let room = &mut self.room[usize::from(clone.is_some())];
        if *room == 0 && !self.program.is_patched(address) {
            (effects.control, effects.operand) = (Control::Stop, None);
        }
        *room = room.saturating_sub(1);
        let control = effects.control;
        let mut node = Node {
            instruction,
            bytes,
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
            clone,
            before: Live::default(),
            flags_after: 0,
        };
        if matches!(
            control,
            Control::Next | Control::SystemCall | Control::Branch
        ) {
            node.next = Some(self.visit(instruction.next_ip(), clone));
        }
        match control {
            Control::Next | Control::SystemCall => {}
            Control::Jump | Control::Branch => {
                node.target = Some(self.visit(instruction.near_branch_target(), clone));
            }
            Control::Call | Control::IndirectJump if self.check(&mut node) => {}
            Control::Call => self.follow_call(&mut node),
            Control::IndirectJump => self.follow_jump(&mut node),
            Control::Return if self.program.returns_no_flags(address) => {}
            Control::Return => node.flags_after = RETURNED_FLAGS,
            Control::Stop => {
                node.flags_after = ALL_FLAGS;
                self.leaves_a_clone |= clone.is_some() && can_emit(&instruction);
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
        let known = destinations(self.program, &node.instruction);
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
        node.next = is_call.then(|| self.visit(node.instruction.next_ip(), node.clone));
        for (address, callee) in callees {
            node.cases.push(match is_call {
                true => self.visit_clone(address, &callee),
                false => self.visit(address, node.clone),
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
        let callee = self.callees.of(self.program, call);
        let inlined = Inlined::of(&callee, call.next_ip(), self.program, self.options);
        let stays = match &callee {
            Callee::Allocates(_) => inlined.is_some(),
            _ if !self.options.has(Pass::Clones) => false,
            Callee::Closed(callee) => in_clone || self.is_worth_cloning(callee),
            Callee::Leaf | Callee::Frees(_) => true,
            Callee::DeadEnd | Callee::Open => false,
        };
        if !stays {
            node.flags_after = flags_into_callee(self.program, call);
            self.leaves_a_clone |= in_clone && !callee.is_harmless_import();
            return;
        }
        (node.next, node.inlined) = (Some(self.visit(call.next_ip(), node.clone)), inlined);
        if let Callee::Closed(callee) = callee {
            node.target = Some(self.visit_clone(call.near_branch_target(), &callee));
        }
    }

    /// An indirect jump: a tail call through the GOT, a switch, or one that nothing is known of.
    fn follow_jump(&mut self, node: &mut Node) {
        let (jump, address) = (&node.instruction, node.address());
        let is_import = jump.is_ip_rel_memory_operand()
            && (self.program.import(address, jump.ip_rel_memory_address())).is_some();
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
            node.cases.push(self.visit(case, node.clone));
        }
    }
}

/// The flags that a callee may read. A call through a pointer or the PLT follows the psABI,
/// which passes none; a direct one may be between two pieces of assembly.
fn flags_into_callee(program: &dyn Program, call: &Instruction) -> u32 {
    if !call.is_call_near() {
        return 0;
    }
    let (mut address, mut unwritten, mut read) = (call.near_branch_target(), ALL_FLAGS, 0);
    for _ in 0..PEEK {
        let (instruction, _) = decode(program, address);
        read |= instruction.rflags_read() & unwritten;
        unwritten &= !instruction.rflags_modified();
        address = match instruction.flow_control() {
            _ if unwritten == 0 => return read,
            iced_x86::FlowControl::Next => instruction.next_ip(),
            iced_x86::FlowControl::IndirectBranch | iced_x86::FlowControl::IndirectCall => {
                return read;
            }
            _ if instruction.is_jmp_short_or_near() || instruction.is_call_near() => {
                instruction.near_branch_target()
            }
            _ => break,
        };
    }
    read | unwritten
}
