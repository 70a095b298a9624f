//! Stands between the program and the kernel, so that neither notices hidden pools.
//!
//! This begins at the first compression or the first thread, whichever comes first. So it always
//! begins while there is one thread, and none is blocked in a system call.

mod arguments;
mod calls;
mod context;
mod delivery;
mod dispatch;
mod exec;
pub mod exports;
mod faults;
mod helper;
mod locking;
mod memory;
mod restrictions;
pub mod signals;
mod strings;
mod tasks;

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use analysis::reason::Reason;

pub use exec::Environment;

use crate::code::text;
use crate::engine::{self, Engine, POOLING, THREADED, WATCHING};
use crate::{file, pool, sys};

unsafe extern "C" {
    /// Cleared by `pthread_create` before it allocates anything.
    static __libc_single_threaded: u8;
}

#[inline]
pub fn notice_threads() {
    // SAFETY: only the one thread that there is changes it.
    let is_single = unsafe { (&raw const __libc_single_threaded).read_volatile() } != 0;
    if !is_single && !THREADED.load(Relaxed) && engine::exists() {
        engine::locked(Engine::prepare_for_threads);
    }
}

fn thread_count() -> Option<u64> {
    // Each thread is a subdirectory, beside "." and "..".
    file::status_of(c"/proc/self/task", 0)?
        .st_nlink
        .checked_sub(2)
}

/// Whether this task runs on another's thread block, as a child of `vfork` does. Patches that it
/// made would reach its parent, and its signal handlers would not.
fn is_borrowed_thread() -> bool {
    let mut clock = 0;
    // SAFETY: only reads the thread's id from its block, and nothing is patched yet.
    unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &raw mut clock) };
    // The inverse of the kernel's MAKE_THREAD_CPUCLOCK.
    !(clock >> 3) as u64 != sys::thread_id()
}

impl Engine {
    /// Says whether pools may be hidden now.
    pub fn watch(&mut self) -> bool {
        if !WATCHING.load(Relaxed)
            && POOLING.load(Relaxed)
            && !is_borrowed_thread()
            && let Err(reason) = self.start_watching()
        {
            self.withdraw(reason);
        }
        WATCHING.load(Relaxed)
    }

    pub fn watch_if_limited(&mut self) {
        let is_finite = |resource| sys::soft_limit(resource) != libc::RLIM_INFINITY;
        if !WATCHING.load(Relaxed) && (is_finite(libc::RLIMIT_AS) || is_finite(libc::RLIMIT_DATA)) {
            self.watch();
        }
    }

    fn start_watching(&mut self) -> Result<(), Reason> {
        if thread_count().ok_or(Reason::NoProcMaps)? > 1 {
            return Err(Reason::ForeignThread);
        }
        if !self.hold_ballast(0) {
            self.retreat(Reason::OutOfSpace);
            return Ok(());
        }
        if text::is_forbidden() {
            return Err(Reason::Mdwe);
        }
        pool::table()
            .helper
            .store(helper::entry as *const () as u64, Release);
        let thread = self.thread();
        thread.id.set(sys::thread_id());
        self.take_signals(thread);
        WATCHING.store(true, Release);
        dispatch::start(thread);
        thread.run_watched();
        self.watch_new_code()
    }

    fn watch_new_code(&mut self) -> Result<(), Reason> {
        self.code.modules.refresh()?;
        self.code.watch_modules(!dispatch::is_used())?;
        if self
            .code
            .modules
            .other_code
            .iter()
            .any(|range| !self.code.is_emitted(range.start))
        {
            self.give_up(Reason::GeneratedCode);
        } else if self.code.modules.has_ring {
            self.give_up(Reason::AsyncIo);
        }
        Ok(())
    }

    /// `still_emitted` says that some thread may go on in emitted code for a while.
    pub fn stop_watching(&mut self, still_emitted: bool) {
        if WATCHING.swap(false, SeqCst) {
            dispatch::stop();
            self.code.remove_patches();
            let thread = self.thread();
            self.return_signals(thread, still_emitted);
        }
    }

    fn prepare_for_threads(&mut self) {
        if THREADED.load(Relaxed) {
            return;
        }
        if !self.watch() {
            self.withdraw(Reason::ForeignThread);
        }
        THREADED.store(true, Release);
        // Records become aligned, and code is emitted again with its accesses kept whole.
        self.code.retire_all();
        for id in 0..self.pools.len() as emitter::PoolId {
            if let Some(generation) = pool::get(id).generation() {
                self.change_layout(id, generation.layout.fields(), None);
            }
        }
    }
}
