//! Calls through a pointer that stay in the region: virtual calls, callbacks, and tail calls of them.
//!
//! Such a call is *checked*. Its destination is compared with those that it has been seen to have,
//! and each of those is a clone. Any other traps, and the runtime takes emitted code's return
//! addresses off the stack before the program goes on, since the newcomer may throw.

use std::mem::offset_of;

use iced_x86::{Code, OpKind};
use lifter::x86::{Control, FIRST_ARGUMENT, Reg, number, sized};

use super::clones;
use crate::descriptors::Scratch;
use crate::graph::NodeId;
use crate::lower::machine::{Machine, Path};
use crate::output::{Trap, asm};
use crate::program::Destinations;

/// Loads the address that the current instruction, an indirect call or jump, goes to.
pub fn load_destination(m: &mut Machine, to: Reg) {
    let mut load = m.node.instruction;
    load.set_code(Code::Mov_r64_rm64);
    load.set_op1_kind(load.op0_kind());
    load.set_op1_register(load.op0_register());
    load.set_op0_kind(OpKind::Register);
    load.set_op0_register(sized(to, 8));
    m.snapshot();
    m.out.reencode(&load);
}

/// A register with that address, which is in one or in memory that needs no translation.
pub fn destination(m: &mut Machine) -> Reg {
    m.restore(m.node.effects.inputs());
    number(m.node.instruction.op0_register()).unwrap_or_else(|| {
        let destination = m.temporary();
        load_destination(m, destination);
        destination
    })
}

pub fn call(m: &mut Machine) -> Path {
    let destination = destination(m);
    compare(m, destination)
}

pub fn compare(m: &mut Machine, destination: Reg) -> Path {
    let unseen = move |m: &mut Machine| {
        m.out.save(offset_of!(Scratch, misfit), destination);
        m.trap(Trap::Destination)
    };
    let cases = likely_cases(m);
    let Some((&last, others)) = cases.split_last() else {
        return unseen(m);
    };
    m.free_flags();
    for &case in others {
        let literal = m.out.literal(m.inputs.node(case).address());
        let matches = m.later(move |m| go_to(m, case));
        asm!(m.out; cmp Rq(destination), [=>literal]; je =>matches);
    }
    let (literal, unseen) = (m.out.literal(m.inputs.node(last).address()), m.cold(unseen));
    asm!(m.out; cmp Rq(destination), [=>literal]; jne =>unseen);
    go_to(m, last)
}

/// The destinations that go with what the state knows of the first argument.
fn likely_cases(m: &Machine) -> Vec<NodeId> {
    let Destinations::Seen(seen) = m.inputs.program.destinations(m.node.address()) else {
        return Vec::new();
    };
    let known = m.state.object_of(FIRST_ARGUMENT).map(|it| it.0);
    let is_likely = |&case: &NodeId| {
        (seen.iter()).any(|it| {
            it.address == m.inputs.node(case).address()
                && it.receiver.zip(known).is_none_or(|(had, has)| had == has)
        })
    };
    m.node.cases.iter().copied().filter(is_likely).collect()
}

fn go_to(m: &mut Machine, case: NodeId) -> Path {
    match m.node.effects.control {
        Control::Call => clones::call(m, Some(case)),
        _ => Path::Goes(case),
    }
}
