//! Decides whether a fault is ours, and makes progress if it is: by emitting code, by changing a
//! layout, or by expanding a pool.

use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use emitter::Trap;
use iced_x86::{Code, Instruction, Register};

use super::context::Context;
use super::{calls, emulation};
use crate::engine::chunks::{self, Presence};
use crate::engine::{Engine, stress};
use crate::host::signals::Info;
use crate::host::thread::{self, Thread};
use crate::jit::{Exit, is_plain_string};
use crate::os::phase::WATCHING;
use crate::os::ranges::RECORDS;
use crate::policy::code::{PATCH_ATTEMPTS, affords_traps};
use crate::policy::ledger::{Cost, FAULT_SECONDS};
use crate::store::access::Stopped;
use crate::store::{self, EPOCH, Handle, Misfit};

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

/// What a fault calls for.
#[derive(Clone, Copy)]
enum Step {
    Resume,
    /// With whether its region was retired.
    Trapped(Trap, bool),
    /// This patch has no current code.
    Enter(u64),
    /// A patch is only a trap.
    Hit,
    Missed(Option<Handle>),
    /// Emitted code has looked for a record in a chunk that is held wide.
    Held(Handle),
}

/// Whether flushed code can be left here. A clone that has said that it returns an index has to be heard first.
fn is_between_instructions(exit: &Exit) -> bool {
    // SAFETY: this thread's own, which only its interrupted code uses.
    let returns_index = unsafe { (*thread::scratch()).returned_index };
    (exit.way.boundary || exit.way.follows_call) && !returns_index
}

impl Fault<'_> {
    /// For a SIGSEGV. Says whether it was ours. If not, the context is as the original program would have it.
    pub fn resolve(&mut self) -> bool {
        let (halted, touched) = (self.info.code == libc::SI_KERNEL, self.info.address);
        let is_fetch = self.context.error_code & INSTRUCTION_FETCH != 0;
        let absent = (!halted && !is_fetch)
            .then(|| self.bring(touched))
            .flatten();
        if let Some((pool, Presence::Brought)) = absent {
            (self.engine.policy.ledger).spend(Cost::Conversion, FAULT_SECONDS, &[pool.id]);
            self.engine.review_costs();
            return true;
        }
        if !self.engine.jit.is_emitted(self.context.instruction)
            && store::containing(touched).is_some()
        {
            self.notice_module();
        }
        let (jit, mut also) = (&self.engine.jit, Vec::new());
        let exit = jit.exit_at(self.context.instruction);
        let is_flushed = !halted && is_fetch && jit.regions.arenas.have_flushed(touched);
        if is_flushed && !exit.as_ref().is_some_and(is_between_instructions) {
            return self.engine.jit.regions.reopen();
        }
        let left = exit.map(|exit| {
            self.context.leave(&exit);
            if exit.ends_calls() {
                self.context.restore_returns(jit);
            }
            also = exit.entries.to_vec();
            Left {
                trap: exit.way.trap,
                retired: exit.loaded.retired,
            }
        });

        let (address, patches) = (self.context.instruction, &jit.text.patches);
        let pool = store::containing(touched).filter(|_| !halted);
        // Code outside the modules may be written again at any time, so it cannot be patched.
        if let Some(pool) = pool.filter(|it| it.generation().is_some() && !is_fetch)
            && jit.text.modules.at(address).is_none()
        {
            self.engine.expand(pool, Reason::GeneratedCode);
            return true;
        }
        let step = match left {
            _ if is_flushed => Step::Resume,
            Some(left) if let Some(trap) = left.trap => Step::Trapped(trap, left.retired),
            None if halted => match patches.trampoline_at(address) {
                Some(patch) => Step::Enter(patch),
                None if patches.contains(address) => Step::Hit,
                None => return self.is_first_try(),
            },
            _ if halted || is_fetch => return false,
            Some(_) if let Some((pool, Presence::Held)) = absent => Step::Held(pool),
            // Another thread has brought it.
            Some(_) if absent.is_some() => Step::Resume,
            Some(_) if RECORDS.contains(&touched) => Step::Missed(None),
            _ => match pool {
                Some(pool) if pool.generation().is_some() => Step::Missed(Some(pool)),
                Some(_) => return self.is_first_try(),
                // The stack cannot grow into the room that the ballast holds.
                None if touched.abs_diff(self.context.get(Register::RSP)) < STACK_STEP => {
                    return self.engine.make_room(STACK_STEP);
                }
                None => return false,
            },
        };
        let pool = pool.or(absent.map(|it| it.0)).map(|pool| pool.id);
        self.engine.history.traps += u64::from(halted);
        self.engine.history.faults += u64::from(!halted);
        (self.engine.policy.ledger).spend(Cost::Faults, FAULT_SECONDS, pool.as_slice());

        if !matches!(step, Step::Missed(Some(pool)) if left.is_none() && self.stays_cold(pool)) {
            let Self {
                engine,
                info,
                context,
                thread,
            } = self;
            engine.timed(Cost::Emission, pool.as_slice(), |engine| {
                Fault {
                    engine,
                    info,
                    context,
                    thread,
                }
                .take(step, left, also)
            });
        }
        self.engine.jit.regions.pass(self.thread);
        self.engine.review_costs();
        true
    }

    /// A library is looked at when it first needs the runtime.
    fn notice_module(&mut self) {
        let (at, pool) = (
            self.context.instruction,
            store::containing(self.info.address).map(|it| it.id),
        );
        if self.engine.jit.text.modules.at(at).is_none() {
            (self.engine).timed(Cost::Emission, pool.as_slice(), |it| {
                it.jit.text.modules.notice(at)
            });
        }
    }

    /// If `touched` is in a pool's current view, brings its chunk there. Any code can then simply try again.
    fn bring(&mut self, touched: u64) -> Option<(Handle, Presence)> {
        if let Some(pool) = store::containing(touched).filter(|it| it.is_on_trial()) {
            return Some((pool, chunks::bring_at(self.engine, pool, touched)))
                .filter(|it| it.1 == Presence::Brought);
        }
        let find = |pool: Handle| Some((pool, pool.home().chunk_at(touched)?));
        let (pool, chunk) = match RECORDS.contains(&touched) {
            true => store::all().find_map(find),
            false => store::containing(touched).and_then(find),
        }?;
        Some((pool, chunks::bring(self.engine, pool, chunk)))
    }

    /// Runs the instruction as the program has it, since its operand is wide. Says whether that can be done.
    fn detour(&mut self, pool: Handle) -> bool {
        let (instruction, at) = (self.instruction(), self.context.instruction);
        let address = match emitter::operand_of(&instruction) {
            Some(_) => self.context.effective_address(&instruction),
            None => self.context.get(Register::RDI),
        };
        let is_wide = (store::Home(pool, None).chunk_at(address))
            .is_some_and(|it| chunks::is_wide(self.engine, pool, it));
        let code = is_wide.then(|| self.engine.jit.detour(at).ok()).flatten();
        match code {
            Some(code) => self.context.instruction = code,
            None => self.engine.expand(pool, Reason::Instruction),
        }
        code.is_some()
    }

    /// Does the access here and now, if it has not run often enough to be worth any code.
    fn stays_cold(&mut self, hidden: Handle) -> bool {
        let at = self.context.instruction;
        self.engine.jit.notice_module(at);
        self.engine.jit.tiers.count_fault(at)
            && self
                .access(Some(hidden))
                .is_some_and(|(pool, offset, extent)| {
                    self.engine.jit.facts.learn(at, pool.id, offset, extent);
                    self.emulate()
                })
    }

    /// The next instruction may have become a trap for a jump's sake, and is then not to be run into.
    fn emulate(&mut self) -> bool {
        let (instruction, patches) = (self.instruction(), &self.engine.jit.text.patches);
        let is_free =
            !patches.contains(instruction.next_ip()) || patches.jumps_at(instruction.next_ip());
        // The lock's holder could not take a fault.
        let address = self.context.effective_address(&instruction);
        let pool = store::containing(address)
            .filter(|_| is_free && emitter::operand_of(&instruction).is_some());
        pool.is_some_and(|pool| chunks::bring_at(self.engine, pool, address) != Presence::Held)
            && emulation::run(&instruction, self.context)
    }

    fn take(&mut self, step: Step, left: Option<Left>, mut also: Vec<u64>) {
        let held = match step {
            Step::Held(pool) => Some(pool),
            Step::Trapped(trap, retired) => self.trapped(trap, retired),
            _ => None,
        };
        if held.is_some_and(|pool| self.detour(pool)) {
            return;
        }
        match step {
            Step::Resume | Step::Held(_) | Step::Trapped(..) => {}
            Step::Enter(patch) => self.context.instruction = patch,
            Step::Hit => also.extend(self.hit()),
            Step::Missed(pool) => self.missed(left, pool),
        }
        let is_struck = stress::is_due();
        if is_struck {
            stress::strike(
                self.engine,
                store::containing(self.info.address).map(|pool| pool.id),
            );
        }
        let (at, jit) = (self.context.instruction, &mut self.engine.jit);
        if (is_struck || jit.is_flush_due()) && WATCHING.load(Relaxed) {
            // The runtime may have stepped aside by the time that this thread returns.
            self.context.restore_returns(jit);
            jit.flush();
        }
        let needs_no_code = match step {
            Step::Enter(_) if !jit.text.patches.contains(at) => true,
            Step::Enter(_) => jit.regions.entry(at).is_none() && jit.unpatch_if_idle(at),
            // No patch would ever lead to a region that started here.
            _ if jit.tiers.is_eager() || jit.text.patches.contains(at) => false,
            Step::Resume | Step::Hit => true,
            _ => jit.regions.entry(at).is_none() && self.emulate(),
        };
        if !needs_no_code {
            self.resume(&also);
        }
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
            Some(exit) => {
                self.context.leave(&exit);
                calls::leave(self.thread, self.context);
            }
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

    /// Returns the pool, if the access is to a chunk of it that is held wide.
    fn trapped(&mut self, trap: Trap, retired: bool) -> Option<Handle> {
        // Retired code may be objecting to a layout that is gone; current code will say so again if not.
        if retired {
            return None;
        }
        // SAFETY: this thread's own, which only its interrupted code uses.
        let misfit = unsafe { (*thread::scratch()).misfit };
        let (Trap::Misfit { at, len } | Trap::Demand { at, len, .. }) = trap else {
            let receiver = store::containing(self.context.get(Register::RDI)).map(|pool| pool.id);
            let (call, seconds) = (self.context.instruction, self.engine.clock.seconds());
            (self.engine.jit).learn_destination(call, misfit, receiver, seconds);
            return None;
        };
        let address = self.context.effective_address(&self.instruction()) + u64::from(at);
        let (pool, len) = (store::containing(address)?, len.into());
        let Some((_, offset)) = pool.locate(address) else {
            self.fruitless(pool);
            return None;
        };
        let stopped = match trap {
            Trap::Demand { demand, .. } => Stopped::Demand {
                offset,
                len,
                demand,
            },
            _ => Stopped::Misfit(Misfit {
                offset,
                len,
                value: misfit,
            }),
        };
        self.engine.make_way(pool, address, stopped).then_some(pool)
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
        // The patch whose jump has made it a trap has to find another way.
        let is_removed =
            patched.is_none() && !is_system_call && jit.text.remove_patch(address).is_ok();
        if !is_removed
            && !affords_traps(hits, self.engine.clock.seconds())
            && !self.engine.is_memory_scarce()
        {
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
        let is_eager = jit.tiers.is_eager();
        let covered = news && (is_eager || left.is_some()) && jit.retire_around(at);
        if news && is_eager {
            // SAFETY: the kernel has made this context for this thread.
            unsafe { jit.generalise(at, self.context.registers()) };
        }
        if left.is_none() && is_eager {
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
            None => jit.patch_access(at),
        }
    }

    fn fruitless(&mut self, pool: Handle) {
        let fault = [self.context.instruction, EPOCH.load(Relaxed)];
        if let Err(reason) = self.engine.policy.count_fruitless(pool.id, fault) {
            self.engine.expand(pool, reason);
        }
    }
}
