//! Jumps between versions.

use dynasmrt::DynamicLabel;
use iced_x86::ConditionCode;

use crate::state::Holds;
use crate::versions::{Emitter, Path, asm};

impl Emitter<'_> {
    pub fn branch(&mut self) -> Path {
        let node = self.node();
        self.prepare_flags();
        let condition = node.instruction.condition_code();
        let tested = self.state.tested.take();
        let mut following = self.state;
        // A null index is a null address already.
        if let (Some(reg), ConditionCode::e | ConditionCode::ne) = (tested, condition) {
            let (null, other) = match condition {
                ConditionCode::e => (&mut self.state, &mut following),
                _ => (&mut following, &mut self.state),
            };
            null.set(reg, Holds::Plain);
            other.non_null |= 1 << reg;
        }
        let (target, next) = (node.target.zip(node.next)).expect("a branch has two successors");
        // Where falling through would only be a jump, the other way gets to fall through.
        following.trim(self.flow.nodes[next].before);
        if let Some(label) = self.version_of(next, &following) {
            let mut opposite = node.instruction;
            opposite.negate_condition_code();
            self.jump_if(opposite.condition_code(), label);
            self.walk(target);
            return Path::Ended;
        }
        let label = self.label_of(target);
        self.jump_if(condition, label);
        self.state = following;
        Path::Continues
    }

    pub fn jump_if(&mut self, condition: ConditionCode, label: DynamicLabel) {
        match condition {
            ConditionCode::None => asm!(self; jmp =>label),
            ConditionCode::o => asm!(self; jo =>label),
            ConditionCode::no => asm!(self; jno =>label),
            ConditionCode::b => asm!(self; jb =>label),
            ConditionCode::ae => asm!(self; jae =>label),
            ConditionCode::e => asm!(self; je =>label),
            ConditionCode::ne => asm!(self; jne =>label),
            ConditionCode::be => asm!(self; jbe =>label),
            ConditionCode::a => asm!(self; ja =>label),
            ConditionCode::s => asm!(self; js =>label),
            ConditionCode::ns => asm!(self; jns =>label),
            ConditionCode::p => asm!(self; jp =>label),
            ConditionCode::np => asm!(self; jnp =>label),
            ConditionCode::l => asm!(self; jl =>label),
            ConditionCode::ge => asm!(self; jge =>label),
            ConditionCode::le => asm!(self; jle =>label),
            ConditionCode::g => asm!(self; jg =>label),
        }
        self.jumps
            .push((self.offset(), condition == ConditionCode::None));
    }
}

/// Aims each of `jumps` that leads to an unconditional one at that one's target.
pub fn shorten(code: &mut [u8], jumps: &[(usize, bool)]) {
    const JUMP_BYTES: usize = 5;
    let target = |code: &[u8], end: usize| {
        let distance = i32::from_le_bytes(*code[..end].last_chunk().expect("a jump ends there"));
        end.wrapping_add_signed(distance as isize)
    };
    for &(end, _) in jumps {
        let following = target(code, end) + JUMP_BYTES;
        if jumps.binary_search(&(following, true)).is_ok() {
            let distance = target(code, following).wrapping_sub(end) as i32;
            code[end - 4..end].copy_from_slice(&distance.to_le_bytes());
        }
    }
}
