//! Requests to the runtime: the slow path, and system calls.

use std::mem::offset_of;

use iced_x86::{Code, Instruction};

use crate::access::with_memory;
use crate::clearing::is_byte_masked_store;
use crate::descriptors::{ARENA_START, HELPER_FRAME, MAX_POOLS, Request, SLOT_BITS, Scratch, at};
use crate::effects::Reg;
use crate::versions::{Emitter, Path, asm};

impl Emitter<'_> {
    /// Calls the runtime, in the original program's state. The original instruction's address
    /// goes with the request, so that an unwinder can get from the runtime to the program.
    pub fn request(&mut self, request: Request, resume: u64) {
        self.clone_makes_requests |= self.node().clone.is_some();
        asm!(self
            ; lea rsp, [rsp - HELPER_FRAME]
            ; mov DWORD [rsp], resume as i32
            ; mov DWORD [rsp + 4], (resume >> 32) as i32
            ; mov DWORD [rsp + 8], request.bits()
            ; call QWORD [at::HELPER]
            ; lea rsp, [rsp + HELPER_FRAME]
        );
    }

    /// Jumps if the address in `reg`, which is lost, is in a hidden pool.
    pub fn jump_if_hidden(&mut self, reg: Reg, hidden: dynasmrt::DynamicLabel) {
        let elsewhere = self.label();
        asm!(self
            ; shr Rq(reg), SLOT_BITS as i8
            ; sub Rd(reg), (ARENA_START >> SLOT_BITS) as i32
            ; cmp Rd(reg), MAX_POOLS as i32
            ; jae =>elsewhere
            ; cmp BYTE [Rq(reg) + at::HIDDEN], 0
            ; jne =>hidden
            ; =>elsewhere
        );
    }

    /// The slow path, which can do any instruction at any offset of any pool: the runtime fills
    /// the buffer, the instruction runs on it, and the runtime stores it.
    pub fn slow_access(&mut self) -> Path {
        self.restore(self.node().effects.address);
        self.free_flags();
        let address = self.temporary();
        let hidden = self.cold(move |emitter| {
            let (operand, here) = (emitter.operand(), emitter.node().address());
            let (size, saved) = (
                operand.size as u8,
                emitter.scratch(offset_of!(Scratch, address)),
            );
            emitter.effective_address(address, 0);
            asm!(emitter; fs mov [saved], Rq(address));
            emitter.settle();
            let instruction = &emitter.node().instruction;
            // Such a store needs nothing fetched.
            let byte_mask = is_byte_masked_store(instruction);
            if byte_mask {
                let mask = emitter.in_scratch(offset_of!(Scratch, mask));
                emitter.encode(Instruction::with2(
                    Code::VEX_Kmovq_m64_kr,
                    mask,
                    instruction.op_mask(),
                ));
            } else if operand.reads || operand.masked {
                emitter.request(Request::Fetch(size), here);
            }
            let path = emitter.run_on(with_memory(emitter.unlocked(), emitter.buffer(0)));
            if operand.writes {
                let request = if byte_mask {
                    Request::CommitMasked(size)
                } else if operand.masked {
                    Request::CommitChanges(size)
                } else {
                    Request::Commit(size)
                };
                emitter.request(request, emitter.node().instruction.next_ip());
            }
            path
        });
        self.effective_address(address, 0);
        self.jump_if_hidden(address, hidden);
        self.original()
    }

    /// The call itself is made from here, where a signal or a new thread finds nothing of the
    /// runtime on the stack. `syscall` overwrites `rcx`, so that can carry the runtime's answer.
    pub fn system_call(&mut self) -> Path {
        self.settle();
        self.request(Request::SystemCall, self.node().address());
        let (native, done) = (self.label(), self.label());
        asm!(self; jrcxz =>native; jmp =>done; =>native);
        self.boundary();
        asm!(self; syscall);
        // A signal that has interrupted the call is handled here, at the following instruction.
        let call = self.id;
        self.id = (self.node().next).expect("a system call has a next instruction");
        self.boundary();
        self.request(Request::Returned, self.node().address());
        self.id = call;
        asm!(self; =>done);
        Path::Continues
    }
}
