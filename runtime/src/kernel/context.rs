//! The kernel's signal frame, as in arch/x86/include/uapi/asm/{ucontext,sigcontext}.h.

use iced_x86::{Instruction, Register};

use crate::host::thread;
use crate::jit::Exit;
use crate::jit::{Jit, returns};
use crate::store::codec;

/// Where each register is in the frame, in the order of their encoding.
const PLACES: [usize; 16] = [13, 14, 12, 11, 15, 10, 9, 8, 0, 1, 2, 3, 4, 5, 6, 7];

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Context {
    kind: u64,
    link: u64,
    pub stack: libc::stack_t,
    general: [u64; 16],
    pub instruction: u64,
    pub flags: u64,
    segments: u64,
    pub error_code: u64,
    trap_number: u64,
    old_mask: u64,
    fault_address: u64,
    pub vector_state: u64,
    /// The kernel neither reads nor writes these.
    pub reserved: [u64; 8],
    pub mask: u64,
}

impl Context {
    pub fn get(&self, register: Register) -> u64 {
        if register.is_gpr64() {
            self.general[PLACES[register.number()]]
        } else {
            0
        }
    }

    pub fn set(&mut self, register: Register, value: u64) {
        self.general[PLACES[register.number()]] = value;
    }

    /// For an instruction that [`emitter::operand_of`] accepts.
    pub fn effective_address(&self, instruction: &Instruction) -> u64 {
        let indexed = self
            .get(instruction.memory_index())
            .wrapping_mul(instruction.memory_index_scale().into());
        self.get(instruction.memory_base())
            .wrapping_add(indexed)
            .wrapping_add(instruction.memory_displacement64())
    }

    /// In the order of their encoding.
    pub fn registers(&self) -> [u64; 16] {
        PLACES.map(|place| self.general[place])
    }

    fn set_registers(&mut self, registers: [u64; 16]) {
        for (place, value) in PLACES.into_iter().zip(registers) {
            self.general[place] = value;
        }
    }

    /// Leaves no trace of emitted code on the stack of a context that is the original program's.
    pub fn restore_returns(&mut self, jit: &Jit) {
        let mut registers = self.registers();
        // SAFETY: the kernel has made this context for this thread.
        unsafe { returns::restore(jit, self.instruction, &mut registers) };
        self.set_registers(registers);
    }

    /// Turns a context in emitted code into the original program's.
    pub fn leave(&mut self, exit: &Exit) {
        let mut registers = self.registers();
        // SAFETY: this thread's own, which only its interrupted code uses.
        let scratch = unsafe { &*thread::scratch() };
        let (recovery, flags) = (exit.way.recovery, &mut self.flags);
        recovery.apply(&mut registers, flags, scratch, codec::decode_index);
        self.set_registers(registers);
        self.instruction = exit.original;
    }
}
