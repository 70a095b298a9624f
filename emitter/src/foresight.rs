//! Guesses, from one access that has faulted, the accesses that will.
//!
//! Without this a function is emitted again for each of its accesses. The pointer is followed
//! forwards through copies, stack slots, vectors, index fields and direct calls, along the first path that
//! reaches each instruction. A wrong guess costs a test that fails.

use analysis::layout::Encoding;
use iced_x86::{Code, Instruction, InstructionInfoFactory, Mnemonic, Register};
use rustc_hash::FxHashSet;

use crate::effects::{ARGUMENTS, CALLEE_SAVED, Control, Effects, Regs, each, number};
use crate::flow::decode;
use crate::{PoolId, Program};

const BUDGET: usize = 2000;
const MAX_SLOTS: usize = 24;

pub struct Foreseen {
    pub address: u64,
    pub pool: PoolId,
    pub offset: usize,
    pub base_offset: i32,
}

/// A pool, and an offset into one of its objects.
type Pointer = (PoolId, i32);

#[derive(Clone, Default)]
struct Pointers {
    registers: [Option<Pointer>; 16],
    slots: Vec<((Register, u64), Pointer)>,
    /// The last one that went into a vector register, with its neighbours.
    vector: Option<Pointer>,
}

impl Pointers {
    fn of(&self, register: Register) -> Option<Pointer> {
        number(register)
            .filter(|_| register.is_gpr64())
            .and_then(|reg| self.registers[usize::from(reg)])
    }

    fn forget(&mut self, regs: Regs) {
        each(regs).for_each(|reg| self.registers[usize::from(reg)] = None);
    }

    fn is_empty(&self) -> bool {
        self.slots.is_empty() && self.vector.is_none() && self.registers.iter().all(Option::is_none)
    }
}

fn is_from_vector(instruction: &Instruction) -> bool {
    use Mnemonic::{Movq, Pextrq, Vmovq, Vpextrq};
    matches!(instruction.mnemonic(), Movq | Vmovq | Pextrq | Vpextrq)
        && instruction.op0_register().is_gpr64()
}

/// `known` has what each register points into, before the instruction at `start`.
pub fn foresee(
    program: &dyn Program,
    start: u64,
    known: [Option<(PoolId, i32)>; 16],
) -> Vec<Foreseen> {
    let mut factory = InstructionInfoFactory::new();
    let (mut seen, mut found) = (FxHashSet::default(), Vec::new());
    let mut paths = std::collections::VecDeque::from([(
        start,
        Pointers {
            registers: known,
            ..Pointers::default()
        },
    )]);
    while let Some((address, mut pointers)) = paths.pop_front() {
        if pointers.is_empty() || seen.len() >= BUDGET || !seen.insert(address) {
            continue;
        }
        let instruction = decode(program, address).0;
        let effects = Effects::of(&instruction, &mut factory);
        let (base, displacement) = (
            instruction.memory_base(),
            instruction.memory_displacement64(),
        );
        let access =
            effects
                .operand
                .zip(pointers.of(base))
                .and_then(|(operand, (pool, base_offset))| {
                    let offset =
                        usize::try_from(i64::from(base_offset) + displacement as i64).ok()?;
                    (offset + operand.size <= program.stride(pool)).then_some(Foreseen {
                        address,
                        pool,
                        offset,
                        base_offset,
                    })
                });
        let indexed = instruction.memory_index() != Register::None;
        let slot = (matches!(base, Register::RSP | Register::RBP)
            && !indexed
            && pointers.of(base).is_none())
        .then_some((base, displacement));
        let loaded = access.as_ref().and_then(|access| {
            match program
                .compressed(access.pool)?
                .layout
                .overlapping(access.offset, 8)
            {
                [field] => {
                    if let Encoding::Index { target, .. } = field.encoding {
                        Some((target, 0))
                    } else {
                        None
                    }
                }
                _ => None,
            }
        });
        let in_slot = pointers
            .slots
            .iter()
            .find(|held| Some(held.0) == slot)
            .map(|held| held.1);
        let source = pointers
            .of(instruction.op1_register())
            .or(loaded)
            .or(in_slot);
        let result = match instruction.code() {
            Code::Mov_r64_rm64 | Code::Mov_rm64_r64 => source,
            _ if is_from_vector(&instruction) => pointers.vector,
            Code::Lea_r64_m if !indexed => pointers
                .of(base)
                .and_then(|(pool, offset)| Some((pool, offset.checked_add(displacement as i32)?))),
            code if code.condition_code() != iced_x86::ConditionCode::None => {
                source.or(pointers.of(instruction.op0_register()))
            }
            _ => None,
        };
        if instruction.op0_register().is_vector_register() && effects.operand.is_some() {
            pointers.vector = loaded;
        }
        // The first element of an array says little about where the index will lead.
        found.extend(access.filter(|_| !indexed));
        pointers.forget(effects.writes);
        if let Some(reg) =
            number(instruction.op0_register()).filter(|reg| effects.writes & (1 << reg) != 0)
        {
            pointers.registers[usize::from(reg)] = result;
        } else if let (Some(slot), Code::Mov_rm64_r64) = (slot, instruction.code()) {
            pointers.slots.retain(|held| held.0 != slot);
            let room = pointers.slots.len() < MAX_SLOTS;
            pointers.slots.extend(
                pointers
                    .of(instruction.op1_register())
                    .filter(|_| room)
                    .map(|pointer| (slot, pointer)),
            );
        }
        let (next, target) = (instruction.next_ip(), instruction.near_branch_target());
        match effects.control {
            Control::Next => paths.push_front((next, pointers)),
            Control::Jump => paths.push_front((target, pointers)),
            Control::Branch => paths.extend([(next, pointers.clone()), (target, pointers)]),
            Control::Call => {
                let mut arguments = Pointers {
                    registers: pointers.registers,
                    ..Pointers::default()
                };
                arguments.forget(!ARGUMENTS);
                pointers.forget(!CALLEE_SAVED);
                paths.push_front((next, pointers));
                paths.extend(instruction.is_call_near().then_some((target, arguments)));
            }
            _ => {}
        }
    }
    found
}
