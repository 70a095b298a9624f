//! The runtime's slowly changing state, and the one lock that covers it.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use analysis::reason::Reason;

use crate::clock::Clock;
use crate::code::Code;
use crate::config::Config;
use crate::heap::leftovers;
use crate::heap::sites::Sites;
use crate::kernel::signals::Actions;
use crate::planning::Planned;
use crate::pool::{PoolState, Space};
use crate::program::Mapped;
use crate::report::Diagnostics;
use crate::stats::Event;
use crate::stress::Stress;
use crate::thread::Threads;
use crate::{room, sys};

/// The program has, or is about to have, a second thread.
pub static THREADED: AtomicBool = AtomicBool::new(false);
/// Signals and system calls go through the runtime, so pools may be hidden.
pub static WATCHING: AtomicBool = AtomicBool::new(false);
/// Pools may be made, and may grow.
pub static POOLING: AtomicBool = AtomicBool::new(false);
/// The program may have a seccomp filter of its own, so the runtime makes no system call.
pub static SEALED: AtomicBool = AtomicBool::new(false);
/// Counts switches, so that code which faulted can tell whether one was the cause.
pub static EPOCH: AtomicU64 = AtomicU64::new(0);

pub struct Engine {
    pub config: Config,
    pub clock: Clock,
    /// The process that the runtime started in, as opposed to its forks.
    pub process: u64,
    pub pools: Vec<PoolState>,
    pub space: Space,
    pub sites: Sites,
    pub plan: Planned,
    pub code: Code,
    pub threads: Threads,
    pub actions: Actions,
    /// Why no pool will be compressed any more.
    pub gave_up: Option<Reason>,
    pub stress: Option<Stress>,
    /// The runtime's own file, if the next program is to have it too.
    pub image: Option<Mapped>,
    pub diagnostics: Option<Diagnostics>,
    pub summary_due: bool,
    /// The files that the user has been told could not be written.
    pub unwritten: std::cell::RefCell<Vec<std::ffi::CString>>,
    pub started: f64,
    pub faults: u64,
    pub traps: u64,
    pub events: Vec<Event>,
}

impl Engine {
    pub fn new(config: Config, clock: Clock) -> Self {
        Self {
            process: sys::process_id(),
            pools: Vec::new(),
            space: Space::new(),
            sites: Sites::default(),
            plan: Planned::default(),
            code: Code::default(),
            threads: Threads::default(),
            actions: Actions::default(),
            gave_up: None,
            stress: config.stress.map(Stress::new),
            image: None,
            diagnostics: config.verbose.then(Diagnostics::keep).flatten(),
            summary_due: config.verbose,
            started: sys::seconds(),
            faults: 0,
            traps: 0,
            events: Vec::new(),
            config,
            clock,
            unwritten: Default::default(),
        }
    }

    /// Expands every pool, for good.
    pub fn give_up(&mut self, reason: Reason) {
        self.gave_up.get_or_insert(reason);
        for pool in 0..self.pools.len() {
            self.expand(pool as _, reason);
        }
    }

    /// Gives up, and also stops everything that needs system calls or patches of our own. Pools
    /// only hand out the free objects that they have.
    pub fn withdraw(&mut self, reason: Reason) {
        self.give_up(reason);
        POOLING.store(false, Relaxed);
        room::release();
        self.sites.forget();
        leftovers::IS_SAFE.fetch_and(reason != Reason::ForeignThread, Relaxed);
        // Other threads may be in emitted code or on their way into a trap, and only watching keeps
        // the program from blocking or replacing the handler that they need.
        let watching_is_harmless = matches!(
            reason,
            Reason::SlowAccesses | Reason::FixedMapping | Reason::NoProcMaps | Reason::NoDescriptor
        );
        let threaded = THREADED.load(Relaxed);
        if !(watching_is_harmless && threaded) {
            // Room can run out in a call that emitted code has made.
            self.stop_watching(threaded || reason == Reason::OutOfSpace);
        }
        // Threads may start unnoticed from now on.
        THREADED.store(true, Release);
    }
}

const STACK_BYTES: usize = 512 << 10;

#[repr(align(16))]
struct Shared {
    /// The lock's holder runs on this, because the program's stack may be nearly full.
    stack: UnsafeCell<[u8; STACK_BYTES]>,
    engine: UnsafeCell<*mut Engine>,
}

// SAFETY: only the lock's holder touches it.
unsafe impl Sync for Shared {}

static SHARED: Shared = Shared {
    stack: UnsafeCell::new([0; STACK_BYTES]),
    engine: UnsafeCell::new(std::ptr::null_mut()),
};

const FREE: u32 = 0;
const HELD: u32 = 1;
const CONTENDED: u32 = 2;
static LOCK: AtomicU32 = AtomicU32::new(FREE);

/// # Safety
/// No other thread may exist.
pub unsafe fn install(engine: Engine) {
    // SAFETY: the caller's.
    unsafe { *SHARED.engine.get() = Box::leak(Box::new(engine)) };
}

/// Whether the launcher or a rewritten file has started the runtime. Without that there is no lock.
pub fn exists() -> bool {
    // SAFETY: it is written once, before there are threads.
    unsafe { !SHARED.engine.get().read().is_null() }
}

pub fn locked<T>(work: impl FnOnce(&mut Engine) -> T) -> T {
    let mut mask = sys::change_signal_mask(libc::SIG_SETMASK, !0);
    let was_watching = WATCHING.load(Relaxed);
    let (result, watching) = locked_in_handler(|engine| {
        let result = work(engine);
        engine.restore_ballast();
        (result, WATCHING.load(Relaxed))
    });
    if watching != was_watching {
        mask = crate::kernel::signals::hand_over_mask(mask, watching);
    }
    sys::change_signal_mask(libc::SIG_SETMASK, mask);
    result
}

/// For callers that have every signal blocked already.
pub fn locked_in_handler<T>(work: impl FnOnce(&mut Engine) -> T) -> T {
    let futex = |operation: i32, value: u32| {
        // SAFETY: the word is a static.
        unsafe {
            sys::call(
                libc::SYS_futex,
                [
                    sys::address_of(&LOCK),
                    (operation | libc::FUTEX_PRIVATE_FLAG) as u64,
                    value.into(),
                ],
            )
        };
    };
    if LOCK.compare_exchange(FREE, HELD, Acquire, Relaxed).is_err() {
        while LOCK.swap(CONTENDED, Acquire) != FREE {
            futex(libc::FUTEX_WAIT, CONTENDED);
        }
    }
    let (mut work, mut result) = (Some(work), None);
    on_own_stack(&mut || {
        result = work
            .take()
            // SAFETY: we hold the lock, and nothing that takes it runs before `install`.
            .map(|work| work(unsafe { &mut **SHARED.engine.get() }))
    });
    if LOCK.swap(FREE, Release) == CONTENDED {
        futex(libc::FUTEX_WAKE, 1);
    }
    result.expect("the work ran")
}

fn on_own_stack(mut work: &mut dyn FnMut()) {
    extern "C" fn run(work: &mut &mut dyn FnMut()) {
        work();
    }
    // SAFETY: the lock's holder owns the stack, and r12 survives the call. The program keeps its
    // floating-point modes and exception flags.
    unsafe {
        std::arch::asm!("mov r12, rsp", "mov rsp, {top}", "push 0x1f80", "push rax", "stmxcsr [rsp]", "ldmxcsr [rsp + 8]",
            "call {run}", "ldmxcsr [rsp]", "mov rsp, r12",
            top = in(reg) SHARED.stack.get().add(1), run = sym run, in("rdi") &raw mut work,
            out("r12") _, clobber_abi("C"));
    }
}
