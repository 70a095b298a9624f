//! Guesses, from one access that has faulted, the accesses that will.
//!
//! Without this a function is emitted again for each of its accesses. The pointer is followed
//! forwards through copies, stack slots, vectors, index fields and direct calls, along the first path that
//! reaches each instruction. A wrong guess costs a test that fails.

use iced_x86::{Code, ConditionCode, Register};
use lifter::x86::{ARGUMENTS, CALLEE_SAVED, Control, Regs, Step, Walk, each, forms, has, number};

use super::Program;
use crate::descriptors::PoolId;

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
    slots: Vec<((Register, i64), Pointer)>,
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

    /// Follows one instruction, and gives its access if that is through one of the pointers.
    fn step(&mut self, program: &dyn Program, step: &Step) -> Option<Foreseen> {
        let (instruction, effects) = (&step.instruction, &step.effects);
        let (base, displacement) = (instruction.memory_base(), forms::displacement(instruction));
        let access = (effects.operand.zip(self.of(base))).and_then(|(operand, pointer)| {
            let (pool, base_offset) = pointer;
            let offset = usize::try_from(i64::from(base_offset) + displacement).ok()?;
            (offset + operand.size <= program.stride(pool)).then_some(Foreseen {
                address: instruction.ip(),
                pool,
                offset,
                base_offset,
            })
        });
        let indexed = instruction.memory_index() != Register::None;
        let is_slot = matches!(base, Register::RSP | Register::RBP) && self.of(base).is_none();
        let slot = (is_slot && !indexed).then_some((base, displacement));
        let loaded = access.as_ref().and_then(|it| link(program, it));
        let in_slot = self.slots.iter().find(|held| Some(held.0) == slot);
        let stored = self.of(instruction.op1_register());
        let source = stored.or(loaded).or(in_slot.map(|held| held.1));
        let to = instruction.op0_register();
        let result = match instruction.code() {
            Code::Mov_r64_rm64 | Code::Mov_rm64_r64 => source,
            _ if forms::is_from_vector(instruction) => self.vector,
            Code::Lea_r64_m if !indexed => (self.of(base))
                .and_then(|(pool, offset)| Some((pool, offset.checked_add(displacement as i32)?))),
            code if code.condition_code() != ConditionCode::None => source.or(self.of(to)),
            _ => None,
        };
        if to.is_vector_register() && effects.operand.is_some() {
            self.vector = loaded;
        }
        self.forget(effects.writes);
        if let Some(reg) = number(to).filter(|&reg| has(effects.writes, reg)) {
            self.registers[usize::from(reg)] = result;
        } else if let (Some(slot), Code::Mov_rm64_r64) = (slot, instruction.code()) {
            self.slots.retain(|held| held.0 != slot);
            let room = self.slots.len() < MAX_SLOTS;
            (self.slots).extend(stored.filter(|_| room).map(|pointer| (slot, pointer)));
        }
        // The first element of an array says little about where the index will lead.
        access.filter(|_| !indexed)
    }
}

/// What the word that `access` starts at points to, if it is an index.
fn link(program: &dyn Program, access: &Foreseen) -> Option<Pointer> {
    let word = (program.compressed(access.pool)?.layout).overlapping(access.offset, 8);
    match word {
        [field] => Some((field.target()?, 0)),
        _ => None,
    }
}

/// `known` has what each register points into, before the instruction at `start`.
pub fn foresee(
    program: &dyn Program,
    start: u64,
    known: [Option<(PoolId, i32)>; 16],
) -> Vec<Foreseen> {
    let in_registers = |registers| Pointers {
        registers,
        ..Pointers::default()
    };
    let (mut walk, mut found) = (Walk::new(|_| 0), Vec::new());
    walk.first(start, in_registers(known));
    while walk.steps < BUDGET
        && let Some((step, mut pointers)) = walk.step(program)
    {
        found.extend(pointers.step(program, &step));
        if step.effects.control == Control::Call {
            let mut arguments = in_registers(pointers.registers);
            arguments.forget(!ARGUMENTS);
            pointers.forget(!CALLEE_SAVED);
            if step.instruction.is_call_near() && !arguments.is_empty() {
                walk.later(step.instruction.near_branch_target(), arguments);
            }
        }
        let mut successors = step.successors().filter(|_| !pointers.is_empty());
        match (successors.next(), successors.next()) {
            (Some(next), Some(target)) => {
                walk.later(next, pointers.clone());
                walk.later(target, pointers);
            }
            (Some(next), None) => walk.first(next, pointers),
            _ => {}
        }
    }
    found
}
