//! How far the runtime is involved in the process, from pooling to having stepped aside.
//!
//! *Watching* begins at the first compression, thread or `exec`, whichever comes first. So it
//! always begins while there is one thread, and none is blocked in a system call.
//!
//! Whoever is refused memory first, the program or the runtime, the runtime *retreats*: it expands
//! every pool into the room that its ballast has kept, and withdraws. Pools are then unmapped as
//! they empty, so the process becomes what it would have been.

use std::ffi::CStr;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use analysis::reason::Reason;
use emitter::PoolId;

use super::Engine;
use crate::alloc::{leftovers, sweep, table};
use crate::host::{dispatch, rewritten, thread};
use crate::os::phase::{DRAINING, POOLING, SEALED, THREADED, WATCHING};
use crate::os::{executable, room, sys};
use crate::policy::memory::SPARE_BYTES;
use crate::report::Reporter;
use crate::store;

impl Engine {
    pub fn start_pooling(&mut self, obstacle: Option<Reason>) {
        self.plan.reserve(&mut self.store, &mut self.policy);
        POOLING.store(true, Relaxed);
        super::blocks::sites::enable(self);
        if self.config.follow_exec {
            self.watch();
        }
        if let Some(reason) = obstacle {
            self.give_up(reason);
            POOLING.store(false, Relaxed);
        }
    }

    /// Says whether pools may be hidden now.
    pub fn watch(&mut self) -> bool {
        if !WATCHING.load(Relaxed) && POOLING.load(Relaxed) && !thread::is_borrowed() {
            match self.start_watching() {
                Ok(()) => self.watch_new_code(),
                Err(reason @ Reason::OutOfSpace) => self.retreat(reason),
                Err(reason) => self.withdraw(reason),
            }
        }
        WATCHING.load(Relaxed)
    }

    fn start_watching(&mut self) -> Result<(), Reason> {
        if thread::count().ok_or(Reason::NoProcMaps)? > 1 {
            return Err(Reason::ForeignThread);
        }
        if !self.hold_ballast(None, 0) {
            return Err(Reason::OutOfSpace);
        }
        if executable::is_forbidden() {
            return Err(Reason::Mdwe);
        }
        let thread = self.threads.current();
        thread.id.set(sys::thread_id());
        self.actions.take_over(thread);
        WATCHING.store(true, Release);
        dispatch::start(thread);
        thread.run_watched();
        Ok(())
    }

    pub fn watch_new_code(&mut self) {
        let text = &mut self.jit.text;
        if let Err(reason) = text
            .modules
            .refresh()
            .and_then(|()| text.watch_modules(!dispatch::is_used()))
        {
            return self.withdraw(reason);
        }
        let modules = &self.jit.text.modules;
        let has_generated_code =
            (modules.other_code.iter()).any(|it| !self.jit.is_emitted(it.start));
        if modules.has_ring {
            self.give_up(Reason::AsyncIo);
        } else if has_generated_code {
            self.notice_generated_code();
        }
    }

    /// Such code cannot be scanned, since it may change at any time. Only dispatch sees its system calls.
    pub fn notice_generated_code(&mut self) {
        if !dispatch::is_used() {
            self.give_up(Reason::GeneratedCode);
        }
    }

    pub fn prepare_for_threads(&mut self) {
        if THREADED.load(Relaxed) {
            return;
        }
        if !self.watch() {
            self.withdraw(Reason::ForeignThread);
        }
        THREADED.store(true, Release);
        // Records become aligned, and code is emitted again with its accesses kept whole. A rewritten file's
        // code for threads is for generations of its own.
        self.jit.retire_all();
        for (pool, generation) in store::all().filter_map(|it| Some((it, it.generation()?))) {
            if self.store.layout(pool, generation.layout.fields()) == generation.layout
                && rewritten::program().is_none()
            {
                pool.publish_routes();
            } else {
                self.change_layout(pool, generation.layout.fields(), None);
            }
        }
    }

    /// Whether a program that this process executes is meant to have the runtime too.
    pub fn hands_on(&self) -> bool {
        self.image.is_some()
            && (self.config.follow_exec || sys::process_id() == self.config.process)
    }

    pub fn reporter(&mut self) -> &mut Reporter {
        &mut self.reporter
    }

    /// The process is about to become a `program` that cannot have the runtime. Unless this `is_last`,
    /// it will probably go on instead, so `-v` waits.
    pub fn report_native_exec(&mut self, program: &CStr, cause: String, is_last: bool) {
        if self.config.wants_report() {
            self.reporter.expect_native_exec(program, cause, is_last);
            self.report();
        }
    }

    /// The launched process is about to call `exec`, which only watching can add the runtime to.
    pub fn prepare_for_exec(&mut self) {
        if !self.watch() && self.config.wants_report() {
            self.reporter.expect_unseen_exec();
            self.report();
        }
    }

    /// Expands every pool, for good.
    pub fn give_up(&mut self, reason: Reason) {
        if self.policy.gave_up.is_none() {
            self.policy.gave_up = Some(reason);
            store::all().for_each(|pool| self.pin(pool, reason));
        }
    }

    /// Gives up, and also stops everything that needs system calls or patches of our own. Pools
    /// only hand out the free objects that they have.
    pub fn withdraw(&mut self, reason: Reason) {
        use Reason::*;
        self.give_up(reason);
        POOLING.store(false, Relaxed);
        room::release();
        table::forget();
        leftovers::IS_SAFE.fetch_and(
            !matches!(reason, ForeignThread | AllocatorBypassed),
            Relaxed,
        );
        let threaded = THREADED.load(Relaxed);
        // Other threads may be in emitted code or on their way into a trap, and only watching keeps
        // the program from blocking or replacing the handler that they need.
        let goes_on = threaded
            && matches!(
                reason,
                SlowAccesses | FixedMapping | NoProcMaps | NoDescriptor | AllocatorBypassed
            );
        if !goes_on && WATCHING.swap(false, SeqCst) {
            dispatch::stop();
            self.jit.retire_all();
            self.jit.text.remove_patches();
            // Room can run out in a call that emitted code has made.
            self.actions
                .hand_back(self.threads.current(), threaded || reason == OutOfSpace);
        }
        // Threads may start unnoticed from now on.
        THREADED.store(true, Release);
    }

    /// The program may be about to forbid system calls that the runtime needs.
    pub fn seal(&mut self) {
        self.withdraw(Reason::Seccomp);
        // A child of `vfork` restricts only itself, and its parent still has a report to write.
        if !thread::is_borrowed() {
            // Nothing that the report tells will change any more, and the filter may forbid writing it.
            self.report();
            SEALED.store(true, SeqCst);
        }
    }

    pub fn retreat(&mut self, reason: Reason) {
        POOLING.store(false, Relaxed);
        DRAINING.store(true, Relaxed);
        self.image = None;
        store::all().for_each(|pool| self.store.close(pool));
        self.withdraw(reason);
        sweep::drain();
    }

    /// Holds the ballast that the pools need once `next` is compressed too, and `more`.
    pub(super) fn hold_ballast(&self, next: Option<PoolId>, more: u64) -> bool {
        room::hold(SPARE_BYTES + self.store.room_to_expand(next) + more)
    }

    /// Must end any work that may have released the ballast.
    pub fn restore_ballast(&mut self) {
        if room::was_disturbed() && !SEALED.load(Relaxed) && !DRAINING.load(Relaxed) {
            let is_held = !WATCHING.load(Relaxed) || self.hold_ballast(None, 0);
            if !is_held || room::is_exhausted() {
                self.retreat(Reason::OutOfSpace);
            }
        }
    }

    /// The program has been refused this many bytes. Says whether it is worth asking again.
    pub fn make_room(&mut self, bytes: u64) -> bool {
        if DRAINING.load(Relaxed) {
            return sweep::drain();
        }
        let least = bytes.saturating_sub(self.store.mapped_bytes() + room::held());
        let could_help = !room::has(bytes) && (room::has(least) || !room::has(0));
        if could_help {
            self.retreat(Reason::OutOfSpace);
        }
        could_help
    }

    /// The program is about to set a `soft` limit. Pools that it would leave no room for are
    /// expanded while the old one still holds.
    pub fn prepare_for_limit(&mut self, resource: libc::__rlimit_resource_t, soft: u64) {
        let old @ [old_soft, hard] = sys::exchange_limits(resource, None);
        if soft < old_soft {
            room::release();
            sys::exchange_limits(resource, Some([soft, hard]));
            let fits = self.hold_ballast(None, 0);
            sys::exchange_limits(resource, Some(old));
            if !fits {
                self.retreat(Reason::OutOfSpace);
            }
        }
    }
}
