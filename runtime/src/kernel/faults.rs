//! Decides whether a fault is ours, and makes progress if it is: by emitting code, by changing a
//! layout, or by expanding a pool.

use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use emitter::Trap;
use iced_x86::{Code, Instruction, Register};

use super::context::Context;
use crate::engine::{Engine, stress};
use crate::host::signals::Info;
use crate::host::thread::{self, Thread};
use crate::jit::is_plain_string;
use crate::os::phase::WATCHING;
use crate::os::ranges::RECORDS;
use crate::policy::code::{PATCH_ATTEMPTS, affords_traps};
use crate::store::{self, EPOCH, Handle};

/// In a page fault's error code.
const INSTRUCTION_FETCH: u64 = 1 << 4;
/// A fault this near the stack pointer may be the stack's growth.
const STACK_STEP: u64 = 1 << 20;

pub struct Fault<'a> {
    pub engine: &'a mut Engine,
    pub info: &'a Info,
    pub context: &'a mut Context,
    pub thread: &'a Thread,
}

/// The region that a fault was in.
#[derive(Clone, Copy)]
struct Left {
    trap: Option<Trap>,
    retired: bool,
}

impl Fault<'_> {
    /// For a SIGSEGV. Says whether it was ours. If not, the context is as the original program would have it.
    pub fn resolve(&mut self) -> bool {
        let (halted, touched) = (self.info.code == libc::SI_KERNEL, self.info.address);
        let (jit, mut also) = (&self.engine.jit, Vec::new());
        let left = jit.exit_at(self.context.instruction).map(|exit| {
            self.context.leave(&exit);
            if exit.ends_calls() {
                self.context.restore_returns(jit);
            }
            also.clone_from(&exit.loaded.entries);
            Left {
                trap: exit.trap(),
                retired: exit.loaded.retired,
            }
        });
        let (address, patches) = (self.context.instruction, &jit.text.patches);
        match left {
            Some(left) if let Some(trap) = left.trap => self.trapped(trap, left.retired),
            None if halted => match patches.trampoline_at(address) {
                Some(patch) => self.context.instruction = patch,
                None if patches.contains(address) => also.extend(self.hit()),
                None => return self.is_first_try(),
            },
            _ if halted || self.context.error_code & INSTRUCTION_FETCH != 0 => return false,
            Some(_) if RECORDS.contains(&touched) => self.missed(left, None),
            _ => match store::containing(touched) {
                Some(pool) if pool.generation().is_some() => self.missed(left, Some(pool)),
                Some(_) => return self.is_first_try(),
                // The stack cannot grow into the room that the ballast holds.
                None if touched.abs_diff(self.context.get(Register::RSP)) < STACK_STEP => {
                    return self.engine.make_room(STACK_STEP);
                }
                None => return false,
            },
        }
        self.engine.history.traps += u64::from(halted);
        self.engine.history.faults += u64::from(!halted);
        if stress::is_due() {
            stress::strike(self.engine, store::containing(touched).map(|pool| pool.id));
        }
        self.resume(&also);
        true
    }

    /// The kernel has not made a system call, but sent SIGSYS. Says whether that was for us.
    pub fn resolve_call(&mut self) -> bool {
        // A program that dispatches its own calls has made the runtime withdraw.
        if !WATCHING.load(Relaxed) && !self.is_first_try() {
            return false;
        }
        self.context.instruction -= self.info.overshoot();
        self.thread.run_watched();
        self.engine.history.traps += 1;
        let (at, mut patched) = (self.context.instruction, None);
        match self.engine.jit.exit_at(at) {
            // A signal's handler has run since the runtime allowed this call.
            Some(exit) => self.context.leave(&exit),
            None if !WATCHING.load(Relaxed) => {}
            None => match self.engine.jit.text.trap_system_call(at) {
                Ok(()) => patched = self.hit(),
                Err(reason) => self.engine.withdraw(reason),
            },
        }
        self.resume(patched.as_slice());
        true
    }

    fn instruction(&self) -> Instruction {
        self.engine.jit.text.instruction(self.context.instruction)
    }

    /// What caused the fault may have gone while this thread waited for the lock: the pool is wide
    /// again, or the patch removed. It is the program's only if it happens again with no switch between.
    fn is_first_try(&self) -> bool {
        let epoch = EPOCH.load(Relaxed);
        let fault = [self.context.instruction, self.info.address, epoch];
        let repeated = self.thread.signals.last_fault.replace(fault) == fault;
        if repeated {
            self.thread.signals.last_fault.take();
        }
        !repeated
    }

    /// Goes on in current emitted code, where there is reason to.
    fn resume(&mut self, also: &[u64]) {
        if WATCHING.load(Relaxed) && emitter::can_emit(&self.instruction()) {
            match self.engine.entry(self.context.instruction, also) {
                Ok(code) => self.context.instruction = code,
                Err(_) => {
                    self.context.restore_returns(&self.engine.jit);
                    self.engine.retreat(Reason::OutOfSpace);
                }
            }
        }
    }

    fn trapped(&mut self, trap: Trap, retired: bool) {
        // Retired code may be objecting to a layout that is gone; current code will say so again if not.
        if retired {
            return;
        }
        // SAFETY: this thread's own, which only its interrupted code uses.
        let misfit = unsafe { (*thread::scratch()).misfit };
        let (Trap::Misfit { at, len } | Trap::Demand { at, len, .. }) = trap else {
            let receiver = store::containing(self.context.get(Register::RDI)).map(|pool| pool.id);
            let (call, seconds) = (self.context.instruction, self.engine.clock.seconds());
            return (self.engine.jit).learn_destination(call, misfit, receiver, seconds);
        };
        let address = self.context.effective_address(&self.instruction()) + u64::from(at);
        let Some(pool) = store::containing(address) else {
            return;
        };
        match (pool.locate(address), trap) {
            (None, _) => self.fruitless(pool),
            (Some((_, offset)), Trap::Demand { demand, .. }) => {
                self.engine.meet(pool, offset, len.into(), demand)
            }
            (Some((_, offset)), _) => self.engine.admit(pool, offset, len.into(), misfit),
        }
    }

    /// The program has run into a patch that is only a trap. Returns what has been patched for it.
    fn hit(&mut self) -> Option<u64> {
        let address = self.context.instruction;
        let is_system_call = self.instruction().code() == Code::Syscall;
        let jit = &mut self.engine.jit;
        let hits = jit.text.patches.count_hit(address);
        let patched = jit.patch_any(match hits {
            PATCH_ATTEMPTS.. => vec![],
            _ if is_system_call => jit.text.ways_into(address),
            _ => vec![address],
        });
        if !affords_traps(hits, self.engine.clock.seconds()) {
            self.engine.withdraw(Reason::SlowAccesses);
        }
        patched
    }

    /// The pool that the instruction touches, where in an object, and its fact's extent.
    fn access(&self, hidden: Option<Handle>) -> Option<(Handle, usize, i32)> {
        let (instruction, context) = (self.instruction(), &self.context);
        let address = context.effective_address(&instruction);
        if emitter::operand_of(&instruction).is_some()
            && let Some(pool) = store::containing(address)
            && pool.generation().is_some()
            && hidden.is_none_or(|hidden| hidden.id == pool.id)
        {
            // Outside every object it counts as crossing an object's end, which is the slow path.
            let offset = pool.locate(address).map_or(pool.stride(), |place| place.1);
            let object = address - offset as u64;
            let base = context.get(instruction.memory_base()).wrapping_sub(object) as i64;
            let is_near = base.unsigned_abs() < 1 << 16;
            return Some((pool, offset, if is_near { base as i32 } else { 0 }));
        }
        let pool = hidden.filter(|_| is_plain_string(&instruction))?;
        let [target, count] = [Register::RDI, Register::RCX].map(|it| context.get(it));
        let offset = pool.locate(target).map_or(0, |place| place.1);
        let len = count.saturating_mul(instruction.memory_size().size() as u64);
        Some((pool, offset, i32::try_from(len).unwrap_or(0)))
    }

    /// An instruction has touched the `hidden` view of a pool, or records that are not there.
    fn missed(&mut self, left: Option<Left>, hidden: Option<Handle>) {
        let Some((pool, offset, extent)) = self.access(hidden) else {
            // Otherwise a null index was followed, or the pool has been expanded: the original will tell.
            hidden.inspect(|&pool| self.engine.expand(pool, Reason::Instruction));
            return;
        };
        let (at, jit) = (self.context.instruction, &mut self.engine.jit);
        let news = jit.facts.learn(at, pool.id, offset, extent);
        let covered = news && jit.retire_around(at);
        if news {
            // SAFETY: the kernel has made this context for this thread.
            unsafe { jit.generalise(at, self.context.registers()) };
        }
        if left.is_none() {
            jit.patch_allocation(at, pool.id);
        }
        match left {
            Some(left) if news || left.retired => {}
            // Its region may predate the pool's compression.
            Some(_) => {
                jit.retire_around(at);
                self.fruitless(pool);
            }
            // A patch nearby may lead here once its region knows of this access, and save making another.
            None if covered => {}
            None if jit.patch(at).is_ok() || jit.patch_any(jit.text.ways_into(at)).is_some() => {}
            None => {
                self.engine.policy.count_slow_fault(pool.id);
                self.engine.govern(pool);
            }
        }
    }

    fn fruitless(&mut self, pool: Handle) {
        let fault = [self.context.instruction, EPOCH.load(Relaxed)];
        if let Err(reason) = self.engine.policy.count_fruitless(pool.id, fault) {
            self.engine.expand(pool, reason);
        }
    }
}
