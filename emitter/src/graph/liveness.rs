//! What is live at each instruction of a region.
//!
//! At an edge that leaves the graph every register is live, because `-fipa-ra` lets a caller
//! rely on any register that its callee happens to leave alone.

use lifter::x86::{
    ALL_FLAGS, ARGUMENTS, CALLEE_SAVED, Control, FIRST_ARGUMENT, RESULT, RSP, Reg, Regs, bit,
    forms, has,
};

use super::{CloneId, Flow, Inlined, Live, Node, NodeId};
use crate::program::callees::PEEK;

/// Where compilers return values, which may be passed on as they are: rax, rcx, rdx and r8.
const RESULTS: Regs = 0b1_0000_0111;

impl Live {
    /// The registers of which more than the lowest byte is needed.
    fn upper(self) -> Regs {
        self.regs & !self.low
    }

    fn join(self, other: Self) -> Self {
        Self {
            regs: self.regs | other.regs,
            read: self.read | other.read,
            low: (self.low | other.low) & !(self.upper() | other.upper()),
            flags: self.flags | other.flags,
            bases: self.bases | other.bases,
            subscripts: self.subscripts | other.subscripts,
            near: self.near | other.near,
            passed: self.passed | other.passed,
            used: self.used | other.used,
            touches: self.touches || other.touches,
            epilogue: false,
        }
    }
}

impl Flow {
    pub(super) fn find_liveness(&mut self) {
        let mut order: Vec<NodeId> = (0..self.nodes.len()).collect();
        order.sort_unstable_by_key(|&id| std::cmp::Reverse(self.nodes[id].address()));
        let endless = self.find_endless(&order);
        let flows: Vec<_> = self.nodes.iter().map(pointer_flow).collect();
        let calls =
            (self.nodes.iter()).flat_map(|node| node.callees().zip(std::iter::repeat(node.next)));
        let returns: Vec<(CloneId, NodeId)> = calls
            .filter_map(|(callee, next)| self.nodes[callee].clone.zip(next))
            .collect();
        // A node is worked out again only if one that follows it has changed since.
        let (mut changed, mut clock) = (true, 0);
        let [mut changed_at, mut seen_at] = [(); 2].map(|()| vec![0u32; self.nodes.len()]);
        while std::mem::take(&mut changed) {
            let mut returned = vec![Live::default(); self.clones.len()];
            for &(clone, next) in &returns {
                returned[clone] = returned[clone].join(self.nodes[next].before);
            }
            for &id in &order {
                let node = &self.nodes[id];
                let mut successors = node.next.iter().chain(&node.target).chain(&node.cases);
                let is_stale = seen_at[id] == 0
                    || node.effects.control == Control::Return && node.clone.is_some()
                    || successors.any(|&it| changed_at[it] >= seen_at[id]);
                if !is_stale {
                    continue;
                }
                clock += 1;
                seen_at[id] = clock;
                let after = self.live_after(node, &returned);
                let mut before = live_before(&self.nodes[id], flows[id], after);
                if endless[id] {
                    (before.regs, before.low) = (!0, 0);
                }
                if before != node.before {
                    (changed, changed_at[id]) = (true, clock);
                }
                (self.nodes[id].before, self.nodes[id].flags_after) = (before, after.flags);
            }
        }
        for node in &mut self.nodes {
            // The rest of a register that `setcc` writes need not be the program's, if nothing reads it.
            node.effects.reads &= node.before.regs;
        }
        for clone in 0..self.clones.len() {
            let mut nexts = returns.iter().filter(|it| it.0 == clone).map(|it| it.1);
            self.clones[clone].result_is_used = nexts.clone().any(|next| self.reads_result(next))
                && nexts.all(|next| self.nodes[next].before.flags == 0);
        }
    }

    /// Whether the code from `id` reads the result of the call before it, soon and in a straight line.
    fn reads_result(&self, id: NodeId) -> bool {
        let following = std::iter::successors(Some(&self.nodes[id]), |node| {
            let to = node.next.or(node.target);
            Some(&self.nodes[to.filter(|_| node.effects.control != Control::Call)?])
        });
        let first_use = (following.take(PEEK)).find(|node| has(node.effects.uses(), RESULT));
        first_use.is_some_and(|node| has(node.effects.inputs(), RESULT))
    }

    /// `returned` is what is live after any call to each clone.
    fn live_after(&self, node: &Node, returned: &[Live]) -> Live {
        let [next, target] =
            [node.next, node.target].map(|successor| successor.map(|id| self.nodes[id].before));
        let cases = node.cases.iter().map(|&case| self.nodes[case].before);
        let checked = node.is_checked.then(|| {
            let unseen = Live {
                regs: !0,
                read: RESULTS,
                flags: node.flags_after,
                bases: 1 << FIRST_ARGUMENT,
                touches: true,
                ..Live::default()
            };
            cases.clone().fold(unseen, Live::join)
        });
        match (node.effects.control, next, target.or(checked), node.clone) {
            (_, None, ..) if let Some(checked) = checked => checked,
            (Control::Call, Some(next), callee, _) => {
                // A leaf takes its arguments, and a count of vector registers in `al`.
                let leaf = Live {
                    regs: ARGUMENTS | 1 | 1 << RSP,
                    read: RESULTS,
                    ..Live::default()
                };
                let callee = callee.or(node.inlined.map(Inlined::needs)).unwrap_or(leaf);
                let saved = |regs: Regs| regs & CALLEE_SAVED;
                let near = (node.inlined).map_or(0, |it| it.needs().bases | saved(next.near));
                let live = callee.join(Live {
                    regs: saved(next.regs),
                    low: 0,
                    read: saved(next.read),
                    bases: saved(next.bases),
                    subscripts: 0,
                    passed: if node.callees().next().is_some() {
                        callee.bases & ARGUMENTS | saved(next.bases)
                    } else {
                        saved(next.passed)
                    },
                    flags: 0,
                    ..next
                });
                Live { near, ..live }
            }
            (Control::Return, .., Some(clone)) => {
                // Even `-fipa-ra` does not rely on a register that the callee writes, but for a result.
                let after = returned[clone];
                let kept = after.regs & !self.clones[clone].written;
                Live {
                    regs: kept | after.read | CALLEE_SAVED | 1 << RSP,
                    read: after.read,
                    flags: after.flags,
                    ..Live::default()
                }
            }
            (_, Some(next), Some(target), _) => next.join(target),
            (control, ..) => {
                let read = match control {
                    Control::Call | Control::Return => RESULTS,
                    _ => !0,
                };
                let bases = node.inlined.map_or(0, |inlined| inlined.needs().bases);
                let outside = Live {
                    regs: !0,
                    read,
                    flags: node.flags_after,
                    bases,
                    near: bases,
                    ..Live::default()
                };
                cases.fold(next.or(target).unwrap_or(outside), Live::join)
            }
        }
    }

    /// The nodes with no way out but a signal, whose unwinder may want any register.
    fn find_endless(&self, order: &[NodeId]) -> Vec<bool> {
        let (mut endless, mut changed) = (vec![true; self.nodes.len()], true);
        while std::mem::take(&mut changed) {
            for &id in order {
                let node = &self.nodes[id];
                let jump = (node.target).filter(|_| node.effects.control != Control::Call);
                let ways = [node.next, jump].into_iter().flatten();
                let stays = ways.map(|way| endless[way]).min().unwrap_or(false);
                changed |= std::mem::replace(&mut endless[id], stays) != stays;
            }
        }
        endless
    }
}

/// The register that `node` may give a pointer to, and those that the pointer may come from.
fn pointer_flow(node: &Node) -> Option<(Reg, Regs)> {
    let instruction = &node.instruction;
    let picked = |to: Reg| (to, 1 << to | bit(instruction.op1_register()));
    (forms::copy(instruction).map(|(to, from)| (to, 1 << from)))
        .or_else(|| forms::conditional_move(instruction).map(picked))
        .or_else(|| node.pointer_step().map(|(to, from, _)| (to, 1 << from)))
}

fn live_before(node: &Node, flow: Option<(Reg, Regs)>, after: Live) -> Live {
    let effects = &node.effects;
    if matches!(effects.control, Control::Stop | Control::SystemCall) {
        return Live {
            regs: !0,
            read: !0,
            flags: ALL_FLAGS,
            touches: node.touches,
            ..Live::default()
        };
    }
    let mut passed = after.passed & !effects.writes;
    if after.passed != 0
        && let Some((to, from)) = forms::copy(&node.instruction)
    {
        passed |= (after.passed >> to & 1) << from;
    }
    let base = (effects.operand).map_or(0, |_| bit(node.instruction.memory_base()));
    let bases = |after: Regs| {
        let sources = flow.filter(|it| has(after, it.0)).map_or(0, |it| it.1);
        after & !effects.writes | base | sources
    };
    let subscript = node.index().filter(|_| node.touches);
    let low = forms::low_bytes_read(&node.instruction);
    let replaced = if node.instruction.op0_register().is_gpr8() {
        effects.writes & !low
    } else {
        effects.writes
    };
    let upper = after.upper() & !replaced | effects.inputs() & !low;
    let overwritten = forms::set_from_flags(&node.instruction).map_or(0, |it| 1 << it) & !upper;
    let regs = after.regs & !effects.writes | effects.inputs() & !overwritten;
    Live {
        passed,
        regs,
        low: regs & !upper,
        read: (after.read & !effects.writes | effects.inputs()) & !overwritten,
        flags: after.flags & !effects.flags_killed | effects.flags_read,
        bases: bases(after.bases),
        near: bases(after.near),
        subscripts: after.subscripts & !effects.writes | subscript.map_or(0, |index| 1 << index),
        used: after.used | effects.uses(),
        touches: after.touches || node.touches,
        epilogue: after.epilogue || effects.control == Control::Return,
    }
}
