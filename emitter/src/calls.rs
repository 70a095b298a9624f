//! Calls. Most run at their original address; those of closed functions stay in the region.

use std::mem::offset_of;

use iced_x86::{Code, Instruction, OpKind};

use crate::descriptors::Scratch;
use crate::effects::{CALLEE_SAVED, Control, RESULT, Reg, each, number, sized};
use crate::flow::{CloneId, NodeId};
use crate::state::State;
use crate::versions::{Emitter, Path, asm};
use crate::{Pass, PoolId};

/// The pool that each clone may return an index into, and whether that may be an outlier.
pub type Results = Vec<(CloneId, PoolId, bool)>;

impl Emitter<'_> {
    /// Calls a clone of a closed function, or a leaf of libc, with a return address in the region.
    ///
    /// Arguments pass to a clone as the indices that they are. Callee-saved registers keep theirs
    /// too, and the callee is not told: it only saves and restores them.
    pub fn call_within(&mut self, callee: Option<NodeId>) -> Path {
        let node = self.node();
        let (mut kept, mut passed) = (State::default(), State::default());
        for reg in each(!0) {
            let Some(pool) = self.state.index_in(reg) else {
                continue;
            };
            let outliers = self.state.may_be_outlier(reg);
            if CALLEE_SAVED & (1 << reg) != 0 {
                kept.set_index(reg, pool, outliers);
            } else if callee.is_some() {
                passed.set_index(reg, pool, outliers);
            }
        }
        self.convert_to(&kept.with_indices_of(&passed));
        self.snapshot();
        if let Some(callee) = callee {
            self.state = passed;
            let clone = self.label_of(callee);
            asm!(self; call =>clone);
        } else if node.instruction.is_call_near() {
            self.encode(Instruction::with_branch(
                Code::Call_rel32_64,
                node.instruction.near_branch_target(),
            ));
        } else {
            self.encode(Ok(node.instruction));
        }
        // The runtime turns this return address back into the original before a signal handler sees it.
        (self.state, self.id) = (
            kept,
            node.next
                .expect("a call within the region has a next instruction"),
        );
        let clone = callee.and_then(|callee| self.flow.nodes[callee].clone);
        if let Some(&(_, pool, outliers)) = self.results.iter().find(|it| Some(it.0) == clone) {
            return self.receive_index(pool, outliers);
        }
        self.boundary();
        if self.node().emits_nothing() {
            // Or the next instruction's snapshot would take this one's place.
            asm!(self; nop);
        }
        self.walk(self.id);
        Path::Ended
    }

    /// A clone can be left for original code at any access, so its caller must be told what it gets.
    /// No signal is handled between the telling and here.
    fn receive_index(&mut self, pool: PoolId, outliers: bool) -> Path {
        let returned = self.scratch(offset_of!(Scratch, returned_index));
        self.snapshot();
        let plain = self.label_of(self.id);
        asm!(self; fs cmp BYTE [returned], 0; je =>plain; fs mov BYTE [returned], 0);
        self.state.set_index(RESULT, pool, outliers);
        self.walk(self.id);
        Path::Ended
    }

    pub fn clone_return(&mut self, clone: CloneId) -> Path {
        let outliers = self.state.may_be_outlier(RESULT);
        let Some(pool) = (self.state.index_in(RESULT))
            .filter(|_| self.flow.clones[clone].result_is_used && self.options.has(Pass::Indices))
        else {
            return self.original();
        };
        match self.results_seen.iter_mut().find(|it| it.0 == clone) {
            Some(seen) => seen.2 |= outliers && seen.1 == pool,
            None => self.results_seen.push((clone, pool, outliers)),
        }
        if ![outliers, true]
            .iter()
            .any(|&it| self.results.contains(&(clone, pool, it)))
        {
            return self.original();
        }
        let mut goal = State::default();
        goal.set_index(RESULT, pool, outliers);
        self.convert_to(&goal);
        let returned = self.scratch(offset_of!(Scratch, returned_index));
        asm!(self; fs mov BYTE [returned], 1; ret);
        Path::Ended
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
                self.load_destination(callee);
                callee
            });
            self.store_bytes(self.buffer(0), callee, 8);
            return self.transfer_through_buffer();
        }
        Path::Ended
    }

    /// Loads the address that the current instruction, an indirect call or jump, goes to.
    pub fn load_destination(&mut self, to: Reg) {
        let transfer = self.node().instruction;
        let mut load = transfer;
        load.set_code(Code::Mov_r64_rm64);
        load.set_op1_kind(transfer.op0_kind());
        load.set_op1_register(transfer.op0_register());
        load.set_op0_kind(OpKind::Register);
        load.set_op0_register(sized(to, 8));
        self.snapshot();
        self.encode(Ok(load));
    }

    /// Calls or jumps to the address in the buffer, as the current instruction would.
    pub fn transfer_through_buffer(&mut self) -> Path {
        if self.node().is_checked {
            let destination = self.temporary();
            self.load_bytes(destination, self.buffer(0), 8);
            return self.check_destination(destination);
        }
        self.settle();
        if self.node().effects.control == Control::Call {
            self.push_return_address();
        }
        self.encode(Instruction::with1(Code::Jmp_rm64, self.buffer(0)));
        Path::Ended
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
