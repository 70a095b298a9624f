//! Calls with a return address in the region: to clones of closed functions, and to libc's leaves.

use std::mem::offset_of;

use iced_x86::{Code, Instruction};
use lifter::x86::{CALLEE_SAVED, RESULT};

use crate::descriptors::{PoolId, Scratch};
use crate::graph::NodeId;
use crate::lower::machine::{Machine, Path};
use crate::options::Pass;
use crate::output::asm;

const RETURNED: usize = offset_of!(Scratch, returned_index);

/// Calls the clone that starts at `callee`, or else the leaf that the current instruction names.
///
/// Arguments pass to a clone as the indices that they are. Callee-saved registers keep theirs
/// too, and the callee is not told: it only saves and restores them.
pub fn call(m: &mut Machine, callee: Option<NodeId>) -> Path {
    let passed = if callee.is_some() { !CALLEE_SAVED } else { 0 };
    m.convert_to(&m.state.only_indices(CALLEE_SAVED | passed));
    m.snapshot();
    let kept = m.state.only_indices(CALLEE_SAVED);
    if let Some(callee) = callee {
        m.state = m.state.only_indices(passed);
        let clone = m.label_of(callee);
        asm!(m.out; call =>clone);
    } else {
        m.out.reencode(&m.node.instruction);
    }
    // The runtime turns this return address back into the original before a signal handler sees it.
    let next = (m.node.next).expect("a call within the region has a next instruction");
    (m.state, m.node) = (kept, m.inputs.node(next));
    let clone = callee.and_then(|callee| m.inputs.node(callee).clone);
    if let Some(&(_, pool, outliers)) = m.results.expected.iter().find(|it| Some(it.0) == clone) {
        receive_index(m, pool, outliers);
    } else {
        m.boundary();
        if m.node.emits_nothing() {
            // Or the next instruction's snapshot would take this one's place.
            asm!(m.out; nop);
        }
    }
    Path::Goes(next)
}

/// A clone can be left for original code at any access, so its caller must be told what it gets.
/// No signal is handled between the telling and here.
fn receive_index(m: &mut Machine, pool: PoolId, outliers: bool) {
    m.snapshot();
    let (plain, returned) = (m.label_of(m.node.id), m.out.scratch(RETURNED));
    (m.out).encode(Instruction::with2(Code::Cmp_rm8_imm8, returned, 0));
    asm!(m.out; je =>plain);
    m.out.store_immediate(returned, 0, 1);
    m.state.set_index(RESULT, pool, outliers);
}

/// Emits a clone's return, if its result is an index that its callers expect.
pub fn return_index(m: &mut Machine) -> bool {
    let is_used = |&clone: &usize| m.inputs.flow.clones[clone].result_is_used;
    let clone = (m.node.clone.filter(is_used)).filter(|_| m.has(Pass::Indices));
    let Some((clone, pool)) = clone.zip(m.state.index_in(RESULT)) else {
        return false;
    };
    let outliers = m.state.may_be_outlier(RESULT);
    match m.results.seen.iter_mut().find(|it| it.0 == clone) {
        Some(seen) => seen.2 |= outliers && seen.1 == pool,
        None => m.results.seen.push((clone, pool, outliers)),
    }
    let expects = |outliers| m.results.expected.contains(&(clone, pool, outliers));
    let is_expected = expects(outliers) || expects(true);
    if is_expected {
        m.convert_to(&m.state.only_indices(1 << RESULT));
        m.out.store_immediate(m.out.scratch(RETURNED), 1, 1);
        asm!(m.out; ret);
    }
    is_expected
}
