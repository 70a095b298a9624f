//! Charges the thread's meter with what emitted code adds to the run. When that has run out, the runtime
//! takes a sample.

use std::mem::offset_of;

use dynasmrt::DynamicLabel;
use iced_x86::{Code, Instruction};

use crate::descriptors::{Local, RED_ZONE, at};
use crate::graph::Node;
use crate::lower::machine::{Machine, Path};
use crate::options::Tier;
use crate::output::asm;
use crate::program::fact::Fact;

/// Costs are in parts of a nanosecond, of which it has this many.
const PARTS: usize = 4;
/// What it takes to get from a patch to a region and back.
const ENTRY_COST: usize = 3 * PARTS;
/// And to save the flags and restore them.
const FLAGS_COST: usize = 3 * PARTS;
/// No one way through a region has more of its accesses than about this.
const MOST_ACCESSES: usize = 12;

/// An access that goes through text inside objects finds its field by a table, and branches on what it is.
const TEXT_COST: usize = 5 * PARTS;

/// What an access in line adds, and whether that is much. A generic one charges for itself.
fn cost(m: &Machine, node: &Node) -> Option<(usize, bool)> {
    let (size, fact) = (
        node.effects.operand?.size,
        m.inputs.program.fact(node.address())?,
    );
    let is_text = size == 1 && fact.accesses().any(|it| it.1.len() > 2);
    node.touches.then(|| match (size, fact.targets.len()) {
        _ if m.tier() <= Tier::Warm => (0, false),
        // It is put together from words, and the processor cannot forward those to it.
        (17.., _) => (size, true),
        _ if is_text => (TEXT_COST, true),
        (_, 1) => (2 + triple_cost(m, node, fact), false),
        _ => (4 + triple_cost(m, node, fact), false),
    })
}

/// A triple is loaded with one instruction more, and stored in two parts.
fn triple_cost(m: &Machine, node: &Node, fact: &Fact) -> usize {
    let is_triple = fact.accesses().any(|(pool, offsets)| {
        let layout = m.inputs.program.compressed(pool).map(|it| it.layout);
        layout.zip(offsets.first()).is_some_and(|(layout, &at)| {
            layout
                .overlapping(at.into(), 1)
                .iter()
                .any(|it| it.bytes() == 3)
        })
    });
    usize::from(is_triple) << u8::from(node.operand().writes)
}

/// `None` if there is nothing to charge for. Unless it `takes_all`, only the costly accesses count.
fn cost_of(m: &Machine, is_counted: fn(&&Node) -> bool, takes_all: bool) -> Option<usize> {
    let nodes = m.inputs.flow.nodes.iter().filter(is_counted);
    let costs = nodes.filter_map(|node| cost(m, node)).take(MOST_ACCESSES);
    let costs = costs.filter(|it| it.1 || takes_all).map(|it| it.0);
    costs.reduce(|a, b| a + b)
}

fn charge(m: &mut Machine, cost: usize, run_out: DynamicLabel) {
    let (meter, nanoseconds) = (
        m.out.scratch(offset_of!(Local, meter)),
        cost.div_ceil(PARTS).clamp(1, 127),
    );
    (m.out).encode(Instruction::with2(
        Code::Sub_rm32_imm8,
        meter,
        nanoseconds as i32,
    ));
    asm!(m.out; js =>run_out);
}

fn tick(m: &mut Machine) {
    asm!(m.out; lea rsp, [rsp - RED_ZONE]; call QWORD [at::TICK]; lea rsp, [rsp + RED_ZONE]);
}

pub fn entry(m: &mut Machine) {
    let Some(cost) = cost_of(m, |_| true, m.inputs.program.is_metered()) else {
        return;
    };
    m.free_flags();
    let flags = if m.state.flags_saved { FLAGS_COST } else { 0 };
    charge_and_go_on(m, ENTRY_COST + flags + cost);
}

fn charge_and_go_on(m: &mut Machine, cost: usize) {
    let done = m.out.label();
    let run_out = m.cold(move |m| {
        tick(m);
        asm!(m.out; jmp =>done);
        Path::Ended
    });
    charge(m, cost, run_out);
    asm!(m.out; =>done);
}

/// Starts a lap of a loop. After a sample it goes on in the original, so that it gets the next tier's code
/// without having to end first. The full tier's loops add next to nothing, but for their costly accesses.
pub fn lap(m: &mut Machine) {
    let (is_wanted, is_last_tier) = (
        m.node.is_head && m.node.before.flags == 0,
        m.tier() == Tier::Full,
    );
    let takes_all = !is_last_tier && m.inputs.program.is_metered();
    match is_wanted
        .then(|| cost_of(m, |node| node.in_loop, takes_all))
        .flatten()
    {
        None => {}
        Some(cost) if is_last_tier => charge_and_go_on(m, cost),
        Some(cost) => {
            let run_out = m.cold(|m| {
                m.settle();
                tick(m);
                super::leave(m)
            });
            charge(m, cost, run_out);
        }
    }
}
