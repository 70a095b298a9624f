//! What the JIT makes of a fault or a trap, beyond the one instruction.

use emitter::{Pass, PoolId, Program};
use iced_x86::Register;

use super::Jit;
use super::patches::JUMP_BYTES;
use crate::host::rewritten;
use crate::os::sys;
use crate::store;

/// The lengths that a call through a register or through memory can have.
const INDIRECT_CALL_BYTES: std::ops::RangeInclusive<u64> = 2..=8;
const DIRECT_CALL_BYTES: u64 = 5;
/// How soon after its allocation an object is taken to be filled in.
const NEAR_ALLOCATION: u64 = 48;

impl Jit {
    fn has(&self, pass: Pass) -> bool {
        !self.options.disabled.contains(&pass)
    }

    /// The instruction at `address` has touched something new.
    ///
    /// # Safety
    /// `registers` must be this thread's there.
    pub unsafe fn generalise(&mut self, address: u64, registers: [u64; 16]) {
        if self.has(Pass::Foresight) {
            self.foresee(address, registers);
        }
        // SAFETY: the caller's.
        let returns = self
            .has(Pass::IndirectCalls)
            .then(|| unsafe { self.closed_return(address, registers) });
        let Some(returns) = returns.flatten() else {
            return;
        };
        for len in INDIRECT_CALL_BYTES {
            let call = self.text.instruction(returns - len);
            if call.is_call_near_indirect()
                && call.next_ip() == returns
                && self.destinations.start(call.ip())
            {
                self.recheck(call.ip());
            }
        }
    }

    fn foresee(&mut self, address: u64, registers: [u64; 16]) {
        let pointee = |value: u64| {
            let pool = store::containing(value).filter(|pool| pool.generation().is_some())?;
            Some((pool.id, pool.locate(value)?.1 as i32))
        };
        let mut foreseen = emitter::foresee(self, address, registers.map(pointee));
        foreseen.extend(self.facts.twins(&self.text, address).unwrap_or_default());
        for address in self.facts.guess(foreseen) {
            self.retire_around(address);
        }
    }

    /// Where the function around `address` returns to, if it is closed and that is in its module.
    unsafe fn closed_return(&self, address: u64, registers: [u64; 16]) -> Option<u64> {
        let module = self.text.modules.at(address)?;
        module
            .function_around(address)
            .filter(|it| self.callees.is_closed(self, it.start))?;
        let [stack, frame] = [Register::RSP, Register::RBP].map(|it| registers[it.number()]);
        // SAFETY: the caller's, as if the instruction had been a call of one byte.
        let (slot, _) = unsafe { module.unwind(address + 1, stack.checked_sub(8)?, frame) }?;
        // SAFETY: a word of this thread's stack, which is mapped.
        let returns = (slot.is_multiple_of(8) && sys::is_mapped(slot))
            .then(|| unsafe { *(slot as *const u64) });
        returns.filter(|returns| module.text.contains(returns))
    }

    /// The checked `call` has trapped on its way to `address`, so many `seconds` into the run.
    pub fn learn_destination(
        &mut self,
        call: u64,
        address: u64,
        receiver: Option<PoolId>,
        seconds: f64,
    ) {
        // Another module could be unloaded while a clone of its function is in use.
        let module = self
            .text
            .modules
            .at(call)
            .filter(|module| module.text.contains(&address));
        let function = module
            .and_then(|it| it.function_at(address))
            .map(|it| it.start)
            .filter(|&it| it == address);
        for call in self.destinations.learn(call, function, receiver, seconds) {
            self.recheck(call);
        }
    }

    fn recheck(&mut self, call: u64) {
        self.callees.forget_checked();
        self.retire_around(call);
    }

    /// If `access` soon follows a call that allocates only in `pool`, patches the way into that call.
    /// The allocation then runs in line, for the one jump that the access would have needed anyway.
    pub fn patch_allocation(&mut self, access: u64, pool: PoolId) {
        // A rewritten file has its regions already.
        if self.has(Pass::Allocation)
            && rewritten::program().is_none()
            && let Some(returns) = (access.saturating_sub(NEAR_ALLOCATION)..=access)
                .rfind(|it| self.allocations.contains_key(it))
            && self.allocations[&returns].len() == 1
            && self.site(returns).is_some_and(|site| site.1 == pool)
            && let call = self.text.instruction(returns - DIRECT_CALL_BYTES)
            && call.is_call_near()
            && self.callees.allocates(self, &call)
            && let Some(way) = self
                .text
                .ways_into(call.ip())
                .into_iter()
                .find(|&way| way != call.ip())
            && self.text.instruction(way).len() as u64 >= JUMP_BYTES
        {
            _ = self.patch(way);
        }
    }
}
