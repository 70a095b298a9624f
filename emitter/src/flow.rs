//! A region's control-flow graph, one node for each instruction.

use iced_x86::{
    Code, ConditionCode, Decoder, DecoderOptions, Instruction, InstructionInfoFactory, Mnemonic,
    OpKind, Register, RflagsBits,
};
use rustc_hash::FxHashMap;

use crate::allocation::Inlined;
use crate::callees::{Callee, Callees, Closed, destinations};
use crate::effects::{ALL_FLAGS, Control, Effects, Reg, Regs, can_emit, number};
use crate::liveness::Live;
use crate::{Destinations, Options, Pass, Program};

/// The most instructions in a region's graph; code beyond them gets regions of its own.
const BUDGET: usize = 600;
const CLONE_BUDGET: usize = 2000;
/// A callee this simple is cloned even if it touches no pool, to save leaving the region.
const FEW_ACCESSES: usize = 8;
/// A jump table with more targets would take the budget from the code around it.
const MAX_CASES: usize = 32;
/// How far into a callee to look for the flags being overwritten, and after it for its result being read.
pub const PEEK: usize = 24;
/// No convention returns parity or the auxiliary carry, and an index has its own parity.
const RETURNED_FLAGS: u32 = ALL_FLAGS & !(RflagsBits::PF | RflagsBits::AF);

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
    /// It goes to an import that a closed function may.
    is_leaf: bool,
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

    /// A clone is left here, for code that may call anything.
    fn is_cut_off(&self) -> bool {
        let is_handled = self.is_checked || self.next.is_some();
        self.clone.is_some()
            && match self.effects.control {
                Control::Stop => can_emit(&self.instruction),
                Control::Call | Control::IndirectJump => !is_handled && !self.is_leaf,
                _ => false,
            }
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
    address: u64,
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

impl Flow {
    pub fn discover(program: &dyn Program, entries: &[u64], options: &Options) -> Self {
        let may_check = options.has(Pass::IndirectCalls) && options.has(Pass::Clones);
        let mut flow = Self::explore(program, entries, options, may_check);
        // The original of a clone would make its indirect calls unchecked.
        if flow.nodes.iter().any(|node| node.is_checked) && flow.nodes.iter().any(Node::is_cut_off)
        {
            flow = Self::explore(program, entries, options, false);
        }
        flow.find_liveness();
        crate::loops::mark(&mut flow.nodes, entries.len());
        flow
    }

    fn explore(program: &dyn Program, entries: &[u64], options: &Options, may_check: bool) -> Self {
        let (mut factory, own_callees) = (InstructionInfoFactory::new(), Callees::default());
        let callees = program.callees().unwrap_or(&own_callees);
        let has_fact = |address: u64| {
            program.fact(address).is_some_and(|fact| {
                fact.targets
                    .iter()
                    .any(|target| program.compressed(target.pool).is_some())
            })
        };
        let mut places: Vec<(u64, Option<CloneId>)> =
            entries.iter().map(|&entry| (entry, None)).collect();
        let mut ids: FxHashMap<(u64, Option<CloneId>), NodeId> =
            places.iter().copied().zip(0..).collect();
        let (mut nodes, mut room) = (Vec::<Node>::new(), [BUDGET, CLONE_BUDGET]);
        let mut clones: Vec<Cloned> = Vec::new();
        while let Some(&(address, clone)) = places.get(nodes.len()) {
            let (instruction, bytes) = decode(program, address);
            let mut effects = Effects::of(&instruction, &mut factory);
            let room = &mut room[usize::from(clone.is_some())];
            if *room == 0 && !program.is_patched(address) {
                (effects.control, effects.operand) = (Control::Stop, None);
            }
            *room = room.saturating_sub(1);
            let mut visit = |address: u64, clone: Option<CloneId>| {
                *ids.entry((address, clone)).or_insert_with(|| {
                    places.push((address, clone));
                    places.len() - 1
                })
            };
            let control = effects.control;
            let (following, destination) =
                (instruction.next_ip(), instruction.near_branch_target());
            let through_got =
                control == Control::IndirectJump && instruction.is_ip_rel_memory_operand();
            let callee = (control == Control::Call || through_got)
                .then(|| callees.of(program, &instruction));
            let inlined = (callee.as_ref())
                .and_then(|callee| Inlined::of(callee, following, program, options))
                .filter(|inlined| !through_got || matches!(inlined, Inlined::Free(_)));
            let is_leaf = matches!(
                callee,
                Some(Callee::Leaf | Callee::Frees(_) | Callee::DeadEnd)
            );
            let is_import = through_got
                && program
                    .import(address, instruction.ip_rel_memory_address())
                    .is_some();
            let checked = (may_check && !instruction.is_call_near())
                .then(|| checked_callees(program, callees, &instruction, control, clone.is_some()))
                .flatten();
            let mut clone_of = |address: u64, callee: &Closed| {
                let known = clones.iter().position(|clone| clone.address == address);
                Some(known.unwrap_or_else(|| {
                    clones.push(Cloned {
                        address,
                        written: callee.written,
                        result_is_used: false,
                    });
                    clones.len() - 1
                }))
            };
            let is_wanted = |callee: &Closed| match callee.indirect_calls {
                0 => {
                    callee.accesses.len() <= FEW_ACCESSES
                        || callee.accesses.iter().copied().any(has_fact)
                }
                _ => may_check && callee.seen_calls > 0,
            };
            let (next, target) = match control {
                Control::Call if checked.is_some() => (Some(visit(following, clone)), None),
                Control::Call if matches!(inlined, Some(Inlined::Allocation { .. })) => {
                    (Some(visit(following, clone)), None)
                }
                Control::Next | Control::SystemCall => (Some(visit(following, clone)), None),
                Control::Jump => (None, Some(visit(destination, clone))),
                Control::Branch => (
                    Some(visit(following, clone)),
                    Some(visit(destination, clone)),
                ),
                Control::Call if options.has(Pass::Clones) => {
                    match callee.unwrap_or(Callee::Open) {
                        Callee::Closed(callee) if clone.is_some() || is_wanted(&callee) => (
                            Some(visit(following, clone)),
                            Some(visit(destination, clone_of(destination, &callee))),
                        ),
                        Callee::Leaf | Callee::Frees(_) => (Some(visit(following, clone)), None),
                        _ => (None, None),
                    }
                }
                _ => (None, None),
            };
            let touches =
                control == Control::SystemCall || control != Control::Stop && has_fact(address);
            let cases = (control == Control::IndirectJump && !touches)
                .then(|| program.cases(address))
                .filter(|cases| options.has(Pass::JumpTables) && cases.len() <= MAX_CASES);
            let cases = cases.into_iter().flatten();
            let mut cases: Vec<NodeId> = cases.map(|case| visit(case, clone)).collect();
            for (address, callee) in checked.iter().flatten() {
                cases.push(match control {
                    Control::Call => visit(*address, clone_of(*address, callee)),
                    _ => visit(*address, clone),
                });
            }
            let flags_after = match control {
                // It has gone to functions, so it follows the psABI.
                _ if checked.is_some() && !cases.is_empty() => 0,
                Control::Call if next.is_none() => flags_into_callee(program, &instruction),
                Control::Return if program.returns_no_flags(address) => 0,
                Control::Return => RETURNED_FLAGS,
                Control::IndirectJump if is_import => 0,
                Control::IndirectJump | Control::Stop => ALL_FLAGS,
                _ => 0,
            };
            nodes.push(Node {
                instruction,
                bytes,
                effects,
                next,
                target,
                cases,
                is_checked: checked.is_some(),
                is_leaf,
                inlined: inlined.filter(|_| next.is_some() || is_import),
                touches,
                in_loop: false,
                lap: None,
                lap_uses: 0,
                is_join: false,
                clone,
                before: Live::default(),
                flags_after,
            });
        }
        Self { nodes, clones }
    }
}

/// The functions to check an indirect call for, if it is to be checked. Outside a clone there is no
/// need to, and a tail call would gain nothing.
fn checked_callees(
    program: &dyn Program,
    callees: &Callees,
    transfer: &Instruction,
    control: Control,
    in_clone: bool,
) -> Option<Vec<(u64, Closed)>> {
    (control == Control::Call || control == Control::IndirectJump && in_clone).then_some(())?;
    let known = destinations(program, transfer);
    (in_clone || matches!(known, Destinations::Seen(_))).then_some(())?;
    let closed = |address| match callees.at(program, address) {
        Callee::Closed(callee) => Some((address, callee)),
        _ => None,
    };
    known.addresses()?.into_iter().map(closed).collect()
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
