//! Decides whether a SIGSEGV is ours, and makes progress if it is: by emitting code, by changing a
//! layout, or by expanding a pool.

use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use emitter::{Pass, Trap};
use iced_x86::{Mnemonic, Register};

use super::context::{Context, Info};
use crate::code::is_plain_string;
use crate::engine::{EPOCH, Engine, WATCHING};
use crate::pool::{self, Handle};
use crate::stress;
use crate::thread::{self, Thread};

/// In a page fault's error code.
const INSTRUCTION_FETCH: u64 = 1 << 4;
/// Faults in current code that teach nothing, before their pool is expanded.
const MAX_FRUITLESS: u32 = 8;
/// Traps that could not be turned into jumps may take this many a second, at about 3 µs each.
const TRAPS_A_SECOND: f64 = 60_000.0;

const STACK_STEP: u64 = 1 << 20;

fn is_on_stack(address: u64, context: &Context) -> bool {
    address.abs_diff(context.get(Register::RSP)) < STACK_STEP
}

/// The region that a fault was in.
struct Left {
    trap: Option<Trap>,
    retired: bool,
    entries: Vec<u64>,
}

impl Engine {
    /// Says whether the fault was ours. If not, `context` is as the original program would have it.
    pub(super) fn fault(&mut self, info: &Info, context: &mut Context, thread: &Thread) -> bool {
        let halted = info.code == libc::SI_KERNEL;
        let left = self.code.exit_at(context.instruction).map(|exit| {
            context.leave(&exit);
            if exit.ends_calls() {
                context.restore_returns(&self.code);
            }
            Left {
                trap: exit.trap(),
                retired: exit.loaded.retired,
                entries: exit.loaded.entries.clone(),
            }
        });
        let address = context.instruction;
        let mut also = left
            .as_ref()
            .map(|left| left.entries.clone())
            .unwrap_or_default();
        match left {
            Some(Left {
                trap: Some(trap),
                retired,
                ..
            }) => self.trapped(trap, retired, context),
            None if halted => match self.code.patches.trampoline_at(address) {
                Some(patch) => context.instruction = patch,
                None if self.code.patches.contains(address) => also = self.hit(address),
                None => return self.is_first_try(info, context, thread),
            },
            _ if halted || context.error_code & INSTRUCTION_FETCH != 0 => return false,
            Some(_) if pool::RECORDS.contains(&info.address) => self.missed(left, None, context),
            _ => match pool::containing(info.address) {
                Some(pool) if pool.generation().is_some() => self.missed(left, Some(pool), context),
                Some(_) => return self.is_first_try(info, context, thread),
                // The stack cannot grow into the room that the ballast holds.
                None => return is_on_stack(info.address, context) && self.make_room(STACK_STEP),
            },
        }
        *if halted {
            &mut self.traps
        } else {
            &mut self.faults
        } += 1;
        if stress::is_due() {
            self.stress(pool::containing(info.address).map(|pool| pool.id));
        }
        self.resume(context, &also);
        true
    }

    /// The kernel has not made a system call, but sent SIGSYS. Says whether that was for us.
    pub(super) fn dispatched(
        &mut self,
        info: &Info,
        context: &mut Context,
        thread: &Thread,
    ) -> bool {
        // A program that dispatches its own calls has made the runtime withdraw.
        if !WATCHING.load(Relaxed) && !self.is_first_try(info, context, thread) {
            return false;
        }
        context.instruction -= info.overshoot();
        thread.run_watched();
        self.traps += 1;
        let also = match self.code.exit_at(context.instruction) {
            // A signal's handler has run since the runtime allowed this call.
            Some(exit) => {
                context.leave(&exit);
                Vec::new()
            }
            None if !WATCHING.load(Relaxed) => return true,
            None => match self.code.trap_system_call(context.instruction) {
                Ok(()) => self.hit(context.instruction),
                Err(reason) => {
                    self.withdraw(reason);
                    return true;
                }
            },
        };
        self.resume(context, &also);
        true
    }

    /// What caused the fault may have gone while this thread waited for the lock: the pool is wide
    /// again, or the patch removed. It is the program's only if it happens again with no switch between.
    fn is_first_try(&self, info: &Info, context: &Context, thread: &Thread) -> bool {
        let fault = [context.instruction, info.address, EPOCH.load(Relaxed)];
        let repeated = thread.signals.last_fault.replace(fault) == fault;
        if repeated {
            thread.signals.last_fault.take();
        }
        !repeated
    }

    /// Goes on in current emitted code, where there is reason to.
    fn resume(&mut self, context: &mut Context, also: &[u64]) {
        let address = context.instruction;
        if WATCHING.load(Relaxed) && emitter::can_emit(&self.code.instruction(address)) {
            match self.entry(address, also) {
                Some(code) => context.instruction = code,
                None => {
                    context.restore_returns(&self.code);
                    self.retreat(Reason::OutOfSpace);
                }
            }
        }
    }

    fn trapped(&mut self, trap: Trap, retired: bool, context: &Context) {
        // SAFETY: this thread's own, which only its interrupted code uses.
        let misfit = unsafe { (*thread::scratch()).misfit };
        let (Trap::Misfit { at, len } | Trap::Demand { at, len, .. }) = trap else {
            let receiver = pool::containing(context.get(Register::RDI)).map(|pool| pool.id);
            if !retired {
                self.code.learn_destination(
                    context.instruction,
                    misfit,
                    receiver,
                    self.clock.seconds(),
                );
            }
            return;
        };
        let address =
            context.effective_address(&self.code.instruction(context.instruction)) + u64::from(at);
        // Retired code may be objecting to a layout that is gone; current code will say so again if not.
        let Some((pool, (_, offset))) = pool::containing(address)
            .filter(|_| !retired)
            .and_then(|pool| Some((pool, pool.locate(address)?)))
        else {
            return self.fruitless(pool::containing(address).filter(|_| !retired), context);
        };
        match trap {
            Trap::Demand { demand, .. } => self.meet(pool.id, offset, len.into(), demand),
            _ => self.admit(pool.id, offset, len.into(), misfit),
        }
    }

    /// The program has run into a patch that is only a trap. Returns what has been patched for it.
    fn hit(&mut self, address: u64) -> Vec<u64> {
        let hits = self.code.patches.count_hit(address) as usize;
        let is_system_call = self.code.instruction(address).mnemonic() == Mnemonic::Syscall;
        let candidates = if hits > 4 {
            vec![]
        } else if is_system_call {
            self.code.ways_into(address)
        } else {
            vec![address]
        };
        let patched = candidates.into_iter().find(|&candidate| {
            !self.code.patches.jumps_at(candidate) && self.code.patch(candidate).is_some()
        });
        if hits as f64 > TRAPS_A_SECOND * (0.1 + self.clock.seconds()) {
            self.withdraw(Reason::SlowAccesses);
        }
        patched.into_iter().collect()
    }

    /// An instruction has touched the `hidden` view of a pool, or records that are not there.
    fn missed(&mut self, left: Option<Left>, hidden: Option<Handle>, context: &Context) {
        let at = context.instruction;
        let instruction = self.code.instruction(at);
        let operand =
            emitter::operand_of(&instruction).map(|_| context.effective_address(&instruction));
        let pool = operand
            .and_then(pool::containing)
            .filter(|pool| pool.generation().is_some());
        let (pool, offset, base_offset) = match (pool.zip(operand), hidden) {
            (Some((pool, address)), _) if hidden.is_none_or(|hidden| hidden.id == pool.id) => {
                // Outside every object it counts as crossing an object's end, which is the slow path.
                let offset = pool.locate(address).map_or(pool.stride(), |place| place.1);
                let base = context
                    .get(instruction.memory_base())
                    .wrapping_sub(address - offset as u64);
                (
                    pool,
                    offset,
                    i32::try_from(base as i64)
                        .ok()
                        .filter(|base| base.unsigned_abs() < 1 << 16)
                        .unwrap_or(0),
                )
            }
            (_, Some(hidden)) if is_plain_string(&instruction) => {
                let offset = hidden
                    .locate(context.get(Register::RDI))
                    .map_or(0, |place| place.1);
                let len = context
                    .get(Register::RCX)
                    .saturating_mul(instruction.memory_size().size() as u64);
                (hidden, offset, i32::try_from(len).unwrap_or(0))
            }
            (_, Some(hidden)) => return self.expand(hidden.id, Reason::Instruction),
            // A null index was followed, or the pool has been expanded: the original will tell.
            (_, None) => return,
        };
        let news = self.code.learn(at, pool.id, offset, base_offset);
        let covered = news && self.code.retire_around(at);
        let has = |pass| !self.config.disabled_passes.contains(&pass);
        if news && has(Pass::Foresight) {
            self.code.foresee(at, context.registers());
        }
        if news && has(Pass::IndirectCalls) {
            self.code.notice_caller(at, context.registers());
        }
        if left.is_none() && has(Pass::Allocation) {
            self.code.patch_allocation(at, pool.id);
        }
        match left {
            Some(left) if news || left.retired => {}
            // Its region may predate the pool's compression.
            Some(_) => {
                self.code.retire_around(at);
                self.fruitless(Some(pool), context);
            }
            // A patch nearby may lead here once its region knows of this access, and save making another.
            None if covered => {}
            None if self.code.patch(at).is_some() || self.code.patch_before(at).is_some() => {}
            None => {
                self.pools[usize::from(pool.id)].slow_faults += 1;
                self.govern(pool.id);
            }
        }
    }

    fn fruitless(&mut self, pool: Option<Handle>, context: &Context) {
        let Some(pool) = pool else { return };
        let (key, last) = (
            [context.instruction, EPOCH.load(Relaxed)],
            &mut self.pools[usize::from(pool.id)].fruitless,
        );
        *last = (key, if last.0 == key { last.1 + 1 } else { 1 });
        if last.1 > MAX_FRUITLESS {
            self.expand(pool.id, Reason::Instruction);
        }
    }
}
