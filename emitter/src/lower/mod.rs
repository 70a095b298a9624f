//! Walks a region's graph, emitting a version of each instruction for each state that reaches it.
//!
//! Each part uses only those above it, and none walks on by itself: it gives back a [`Path`].
//!
//! | Part | Job |
//! |---|---|
//! | [`inputs`] | what a region is emitted from |
//! | [`machine`] | one path's registers, and the ways between addresses, indices and records |
//! | [`control`] | an instruction as it is; branches, calls and requests to the runtime |
//! | [`encodings`] | each encoding's load, check and store |
//! | [`passes`] | better code for some instructions, which [`instruction`] tries in order |
//! | [`access`] | how an operand finds its record, and the instruction on it |

mod access;
mod control;
mod encodings;
mod inputs;
mod machine;
mod passes;

use iced_x86::ConditionCode;
use lifter::x86::Control;

use crate::graph::{Flow, Node, NodeId};
use crate::options::{Options, Tier};
use crate::output::{Emitted, OutOfReach};
use crate::program::Program;
use crate::version::Choice;
use control::{branches, checked, clones, meter, requests};
use inputs::Inputs;
use machine::{Machine, Path};
use passes::{allocation, indices, jump_tables};

/// Past this size a region is treated as cold, to keep it in the instruction cache.
const LARGE_REGION: usize = 32 << 10;

pub fn lower(
    program: &dyn Program,
    flow: &Flow,
    origin: u64,
    options: &Options,
) -> Result<Emitted, OutOfReach> {
    if flow.entries.is_empty() {
        return Ok(Emitted::default());
    }
    let run = |expected| {
        let mut m = Machine::new(Inputs::new(program, flow, options), origin);
        m.results.expected = expected;
        walk(&mut m);
        m
    };
    let mut m = run(Vec::new());
    // A caller is emitted before its callee, so it takes a second run to expect an index.
    if !m.results.seen.is_empty() && !m.results.are_unsafe {
        // Only one run is kept at a time, since a large region's takes megabytes.
        let seen = std::mem::take(&mut m.results.seen);
        drop(m);
        m = Some(run(seen))
            .filter(|it| !it.results.are_unsafe)
            .unwrap_or_else(|| run(Vec::new()));
    }
    let mut emitted = m.out.finish()?;
    let is_call = |node: &Node| node.effects.control == Control::Call && node.next.is_some();
    emitted.region.addresses = flow.nodes.iter().map(Node::address).collect();
    emitted.region.generations = m.inputs.into_generations();
    emitted.region.makes_calls = flow.nodes.iter().any(is_call);
    emitted.region.checks_calls = flow.nodes.iter().any(|node| node.is_checked);
    Ok(emitted)
}

fn walk(m: &mut Machine) {
    for &entry in &m.inputs.flow.entries {
        m.out.start_entry();
        (m.state, m.trail) = Default::default();
        (m.node, m.pinned) = (m.inputs.node(entry), 0);
        meter::entry(m);
        follow(m, Path::Goes(entry));
    }
    m.out.start_cold();
    m.is_cold = true;
    follow(m, Path::Ended);
}

/// Emits the rest of `path`, and then every other path of its section.
fn follow(m: &mut Machine, mut path: Path) {
    loop {
        path = match path {
            Path::Continues => (m.node.next.or(m.node.target)).map_or(Path::Ended, Path::Goes),
            Path::Goes(id) => version(m, id),
            Path::Restarts => instruction(m),
            Path::MeetsException => access::exception(m),
            Path::Ended => match m.resume() {
                Some(path) => path,
                None => return,
            },
        };
    }
}

/// Joins a version of the instruction `id`, or emits a new one.
fn version(m: &mut Machine, id: NodeId) -> Path {
    let node = m.inputs.node(id);
    (m.node, m.pinned) = (node, 0);
    m.state.trim(node.before);
    let is_cold = m.is_cold || m.out.offset() > LARGE_REGION;
    match m.versions.choose(node, &m.state, &m.trail, is_cold) {
        Choice::Join(state, label) => {
            m.convert_to(&state);
            m.out.jump_if(ConditionCode::None, label);
            return Path::Ended;
        }
        // A pointer that is in no pool is best followed by the original code.
        Choice::NewVersion(_) if m.trail.has_missed && m.tier() == Tier::Hot && may_leave(m) => {
            m.boundary();
            return control::leave(m);
        }
        Choice::NewVersion(Some(state)) => m.convert_to(&state),
        Choice::NewVersion(None) => {}
    }
    let label = m.out.label();
    m.out.dynamic_label(label);
    m.versions.add(id, m.state, label);
    m.trail.step(node, label);

    m.boundary();
    node.declined
        .inspect(|&why| m.out.decline(node.address(), why));
    if is_done(m) {
        return control::leave(m);
    }
    meter::lap(m);
    instruction(m)
}

/// Whether the original code would do as well from here.
fn is_done(m: &Machine) -> bool {
    let (node, live) = (m.node, &m.node.before);
    // The last few instructions are cheaper to copy than to jump to, and may make indices dead.
    let is_near_end = live.epilogue && m.tier() >= Tier::Hot;
    let worthwhile =
        live.touches || m.state.knows_any(live.bases) || node.clone.is_some() || is_near_end;
    node.effects.control == Control::Stop || !worthwhile && may_leave(m)
}

fn may_leave(m: &Machine) -> bool {
    !m.inputs.program.is_patched(m.node.address())
}

fn instruction(m: &mut Machine) -> Path {
    let node = m.node;
    m.unpin();
    m.rescue_records();
    indices::before_flags(m);
    match node.effects.control {
        _ if node.emits_nothing() => Path::Continues,
        Control::Branch => branches::branch(m),
        Control::SystemCall => requests::system_call(m),
        _ if let Some(inlined) = node.inlined => allocation::inlined_call(m, inlined),
        Control::Return if clones::return_index(m) => Path::Ended,
        _ if node.is_checked && node.effects.operand.is_some() => access::dispatch(m),
        _ if node.is_checked => checked::call(m),
        Control::Call if node.next.is_some() => clones::call(m, node.target),
        Control::IndirectJump if jump_tables::is_worthwhile(m) => jump_tables::jump(m),
        _ if node.effects.operand.is_some() => access::dispatch(m),
        _ if node.touches && node.instruction.is_string_instruction() => access::string(m),
        _ if indices::between_registers(m) || indices::within_object(m) => Path::Continues,
        _ => control::original(m),
    }
}
