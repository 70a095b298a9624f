//! A region's control-flow graph, one node for each instruction.

use iced_x86::{
    Code, ConditionCode, Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register,
};

use crate::Program;
use crate::allocation::Inlined;
use crate::effects::{Control, Effects, Reg, Regs, number};
use crate::liveness::Live;

/// How far into a callee to look for the flags being overwritten, and after it for its result being read.
pub const PEEK: usize = 24;

pub type NodeId = usize;
pub type CloneId = usize;

pub struct Node {
    pub instruction: Instruction,
    pub bytes: [u8; 15],
    pub effects: Effects,
    /// The following instruction, and the target of a jump, a branch or a call to a clone. A call
    /// has a following instruction only if the region makes it.
    pub next: Option<NodeId>,
    pub target: Option<NodeId>,
    /// The likely targets of an indirect jump or of a checked call, in order of address.
    pub cases: Vec<NodeId>,
    pub is_checked: bool,
    pub inlined: Option<Inlined>,
    /// Whether it is known to touch a pool that is compressed, or is a system call.
    pub touches: bool,
    pub in_loop: bool,
    /// The instructions on the shortest way round, if the loop is *tight*: short enough for a
    /// conversion in it to matter.
    pub lap: Option<u8>,
    /// The registers that are used on such ways round.
    pub lap_uses: Regs,
    /// Several instructions lead to it.
    pub is_join: bool,
    /// The clone that it is in, if any. A clone's callers are all in the region.
    pub clone: Option<CloneId>,
    pub before: Live,
    pub flags_after: u32,
}

impl Node {
    pub fn address(&self) -> u64 {
        self.instruction.ip()
    }

    pub fn emits_nothing(&self) -> bool {
        self.effects.control == Control::Jump
            || self.effects.control == Control::Next && self.instruction.mnemonic() == Mnemonic::Nop
    }

    /// The entries of the clones that it calls.
    pub fn callees(&self) -> impl Iterator<Item = NodeId> {
        let entries = self.target.iter().chain(&self.cases).copied();
        entries.filter(|_| self.effects.control == Control::Call)
    }

    /// The registers that its tight loop uses, or else the rest of the region.
    pub fn loop_uses(&self) -> Regs {
        self.lap.map_or(self.before.used, |_| self.lap_uses)
    }

    /// The destination of a conditional move of 64 bits.
    pub fn conditional_move(&self) -> Option<Reg> {
        let instruction = &self.instruction;
        let matches = instruction.condition_code() != ConditionCode::None
            && instruction.op_count() == 2
            && instruction.op0_register().is_gpr64();
        number(instruction.op0_register()).filter(|_| matches)
    }

    /// The destination, the source and the constant of an instruction that may make a pointer to a
    /// field. Smaller steps go through text, and would give a loop a version for every byte.
    pub fn pointer_step(&self) -> Option<(Reg, Reg, i64)> {
        let instruction = &self.instruction;
        let to = instruction.op0_register();
        let (from, distance) = match instruction.code() {
            Code::Lea_r64_m if instruction.memory_index() == Register::None => (
                instruction.memory_base(),
                instruction.memory_displacement64() as i64,
            ),
            Code::Add_rm64_imm8 | Code::Add_rm64_imm32 | Code::Add_RAX_imm32 => {
                (to, instruction.immediate(1) as i64)
            }
            _ => return None,
        };
        let is_pointer = |register: Register| register.is_gpr64() && register != Register::RSP;
        (is_pointer(to) && is_pointer(from) && distance % 8 == 0).then_some(())?;
        Some((number(to)?, number(from)?, distance))
    }

    /// The registers of a 64-bit register-to-register instruction with this mnemonic.
    pub fn registers_of(&self, mnemonic: Mnemonic) -> Option<(Reg, Reg)> {
        let (first, second) = (
            self.instruction.op0_register(),
            self.instruction.op1_register(),
        );
        let matches = self.instruction.mnemonic() == mnemonic
            && self.instruction.op1_kind() == OpKind::Register
            && first.is_gpr64()
            && second.is_gpr64();
        number(first).zip(number(second)).filter(|_| matches)
    }
}

/// The entries are its first nodes.
pub struct Flow {
    pub nodes: Vec<Node>,
    pub clones: Vec<Cloned>,
}

pub struct Cloned {
    pub address: u64,
    pub written: Regs,
    /// A caller is seen to use its result, and none its flags.
    pub result_is_used: bool,
}

/// The original instruction at `address`, and its bytes.
pub fn decode(program: &dyn Program, address: u64) -> (Instruction, [u8; 15]) {
    let mut bytes = [0; 15];
    let len = program.code(address, &mut bytes);
    let mut instruction =
        Decoder::with_ip(64, &bytes[..len], address, DecoderOptions::NONE).decode();
    if instruction.is_invalid() {
        instruction.set_len(0);
        instruction.set_ip(address);
    }
    (instruction, bytes)
}
