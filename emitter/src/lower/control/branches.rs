//! Conditional jumps between versions.

use iced_x86::ConditionCode;

use crate::lower::machine::{Machine, Path};
use crate::version::Holds;

pub fn branch(m: &mut Machine) -> Path {
    m.prepare_flags();
    let condition = m.node.instruction.condition_code();
    let tested = m.state.tested.take();
    let mut following = m.state;
    // A null index is a null address already.
    if let (Some(reg), ConditionCode::e | ConditionCode::ne) = (tested, condition) {
        let (null, other) = match condition {
            ConditionCode::e => (&mut m.state, &mut following),
            _ => (&mut following, &mut m.state),
        };
        null.set(reg, Holds::Plain);
        other.non_null |= 1 << reg;
    }
    let (target, next) = (m.node.target.zip(m.node.next)).expect("a branch has two successors");
    // Where falling through would only be a jump, the other way gets to fall through.
    following.trim(m.after());
    if let Some(label) = m.versions.find(next, &following) {
        let mut opposite = m.node.instruction;
        opposite.negate_condition_code();
        m.out.jump_if(opposite.condition_code(), label);
        return Path::Goes(target);
    }
    let label = m.label_of(target);
    m.out.jump_if(condition, label);
    m.state = following;
    Path::Continues
}
