//! Code that leaves the region's own paths: requests to the runtime, and calls.

use std::mem::offset_of;

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use crate::access::with_memory;
use crate::descriptors::{
    ARENA_START, HELPER_FRAME, MAX_POOLS, Repeat, Request, SLOT_BITS, Scratch, StringOperation, at,
};
use crate::effects::{Control, Reg, number};
use crate::versions::{Emitter, Path, asm};

impl Emitter<'_> {
    /// Calls the runtime, in the original program's state. The original instruction's address
    /// goes with the request, so that an unwinder can get from the runtime to the program.
    fn request(&mut self, request: Request, resume: u64) {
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
    fn jump_if_hidden(&mut self, reg: Reg, hidden: dynasmrt::DynamicLabel) {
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
            if operand.reads || operand.masked {
                emitter.request(Request::Fetch(size), here);
            }
            let path = emitter.run_on(with_memory(emitter.unlocked(), emitter.buffer(0)));
            if operand.writes {
                let request = if operand.masked {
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

    pub fn string_instruction(&mut self) -> Path {
        use Mnemonic::*;
        let node = self.node();
        let instruction = &node.instruction;
        let operation = match instruction.mnemonic() {
            Movsb | Movsw | Movsd | Movsq => StringOperation::Move,
            Stosb | Stosw | Stosd | Stosq => StringOperation::Store,
            Lodsb | Lodsw | Lodsd | Lodsq => StringOperation::Load,
            Scasb | Scasw | Scasd | Scasq => StringOperation::Scan,
            _ => StringOperation::Compare,
        };
        let repeat = match (
            instruction.has_repe_prefix(),
            instruction.has_repne_prefix(),
        ) {
            (true, _) => Repeat::WhileEqual,
            (_, true) => Repeat::WhileUnequal,
            _ => Repeat::Once,
        };
        let request = Request::String {
            operation,
            size: instruction.memory_size().size() as u8,
            repeat,
        };
        self.restore(node.effects.reads);
        self.free_flags();
        let address = self.temporary();
        let hidden = self.cold(move |emitter| {
            emitter.settle();
            emitter.request(request, node.address());
            emitter.finish()
        });
        for op in 0..instruction.op_count() {
            let pointer = match instruction.op_kind(op) {
                OpKind::MemorySegRSI => Register::RSI,
                OpKind::MemoryESRDI => Register::RDI,
                _ => continue,
            };
            asm!(self; mov Rq(address), Rq(pointer.number() as Reg));
            self.jump_if_hidden(address, hidden);
        }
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
        asm!(self; syscall; =>done);
        Path::Continues
    }

    /// A call runs at its original address, so that the callee sees the return address that
    /// unwinders know. Where a patch has overwritten it, that address is pushed by hand.
    pub fn call(&mut self) -> Path {
        let node = self.node();
        let instruction = &node.instruction;
        if !self.program.is_patched(node.address()) {
            self.leave();
        } else if instruction.is_call_near() {
            self.settle();
            self.push_return_address();
            self.jump_out(instruction.near_branch_target());
        } else {
            self.restore(node.effects.reads | node.effects.address);
            let callee = number(instruction.op0_register()).unwrap_or_else(|| {
                let callee = self.temporary();
                let mut load = *instruction;
                load.set_code(Code::Mov_r64_rm64);
                load.set_op0_kind(OpKind::Register);
                load.set_op0_register(crate::effects::sized(callee, 8));
                load.set_op1_kind(OpKind::Memory);
                self.snapshot();
                self.encode(Ok(load));
                callee
            });
            self.store_bytes(self.buffer(0), callee, 8);
            self.transfer_through_buffer();
        }
        Path::Ended
    }

    /// Calls or jumps to the address in the buffer, as the current instruction would.
    pub fn transfer_through_buffer(&mut self) {
        self.settle();
        if self.node().effects.control == Control::Call {
            self.push_return_address();
        }
        self.encode(Instruction::with1(Code::Jmp_rm64, self.buffer(0)));
    }

    /// With a real call, so that the CPU mispredicts one return and not every one after it.
    fn push_return_address(&mut self) {
        let (address, pushed) = (self.node().instruction.next_ip(), self.label());
        self.snapshot();
        asm!(self
            ; call =>pushed
            ; int3
            ; =>pushed
            ; mov DWORD [rsp], address as i32
            ; mov DWORD [rsp + 4], (address >> 32) as i32
        );
    }
}
