//! Wires the layers together behind the one lock: it asks the policy, has the store or the JIT act,
//! and tells the others.

pub mod accounts;

mod lifecycle;
pub mod memory;
mod pools;
pub mod stress;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

use analysis::plan::Plan;
use emitter::PoolId;

use crate::alloc::sites::{Classifier, Sites};
use crate::alloc::table::{self, Frame};
use crate::alloc::{sweep, underneath};
use crate::config::Config;
use crate::host::rewritten;
use crate::host::signals::{self, Actions};
use crate::host::thread::{self, Thread, Threads};
use crate::jit::ahead::is_current;
use crate::jit::{Declined, Jit};
use crate::os::clock::Clock;
use crate::os::phase::{DRAINING, POOLING, SEALED, THREADED, WATCHING};
use crate::os::{lock, sys};
use crate::plan::Planned;
use crate::policy::Policy;
use crate::policy::stress::Stress;
use crate::program::Mapped;
use crate::report::{History, Reporter, Run};
use crate::store::{self, Store};

pub struct Engine {
    pub config: Config,
    pub clock: Clock,
    pub policy: Policy,
    pub threads: Threads,
    pub actions: Actions,
    pub jit: Jit,
    pub history: History,
    /// The runtime's own file, if the next program is to have it too.
    pub image: Option<Mapped>,
    store: Store,
    plan: Planned,
    sites: Sites,
    reporter: Reporter,
    stress: Option<Stress>,
    random: fastrand::Rng,
    /// The seconds that have been counted so far within the work that is being timed.
    timed_within: f64,
}

static ENGINE: AtomicPtr<Engine> = AtomicPtr::new(std::ptr::null_mut());
static WANTS_REPORT: AtomicBool = AtomicBool::new(false);

/// # Safety
/// No other thread may exist.
pub unsafe fn install(config: Config, clock: Clock, plan: Option<Plan>, image: Option<Mapped>) {
    WANTS_REPORT.store(config.wants_report(), Relaxed);
    let policy = Policy::new(&config, rewritten::program().is_some());
    let engine = Engine {
        store: Store::new(config.short_indices, policy.waits_for_maturity()),
        plan: Planned::new(plan, &config),
        jit: Jit::new(&config, table::busiest),
        reporter: Reporter::new(&config),
        stress: config.stress.map(stress::start),
        history: History::new(),
        random: fastrand::Rng::with_seed(0),

        timed_within: 0.0,
        threads: Threads::default(),
        actions: Actions::default(),
        sites: Sites::default(),
        config,
        clock,
        policy,
        image,
    };
    ENGINE.store(Box::leak(Box::new(engine)), Relaxed);
}

/// Whether the lock may be taken: the runtime has been started, and the program has no filter.
pub fn is_open() -> bool {
    !ENGINE.load(Relaxed).is_null() && !SEALED.load(Relaxed)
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
        mask = signals::hand_over_mask(mask, watching);
    }
    sys::change_signal_mask(libc::SIG_SETMASK, mask);
    result
}

/// For callers that have every signal blocked already.
pub fn locked_in_handler<T>(work: impl FnOnce(&mut Engine) -> T) -> T {
    // SAFETY: we hold the lock, and nothing that takes it runs before `install`.
    lock::hold(|| work(unsafe { &mut *ENGINE.load(Relaxed) }))
}

#[inline]
pub fn thread() -> &'static Thread {
    thread::existing().unwrap_or_else(|| locked(|engine| engine.threads.current()))
}

#[inline]
pub fn notice_threads() {
    if !thread::is_single() && !THREADED.load(Relaxed) && is_open() {
        locked(Engine::prepare_for_threads);
    }
}

/// The program has been refused this many bytes. Says whether it is worth asking again.
#[cold]
pub fn make_room(bytes: u64) -> bool {
    is_open() && locked(|engine| engine.make_room(bytes))
}

/// The runtime's destructor.
pub extern "C" fn finish() {
    if WANTS_REPORT.load(Relaxed) && is_open() {
        locked(Engine::report);
    }
}

impl Engine {
    fn classifier(&mut self) -> Classifier<'_> {
        let Self {
            sites,
            config,
            policy,
            store,
            jit,
            plan,
            ..
        } = self;
        Classifier {
            sites,
            config,
            policy,
            store,
            jit,
            plan,
        }
    }

    /// A site's kind and pool, unless nothing is pooled any more.
    pub fn classify(&mut self, size: usize, frame: Frame) -> Option<(u16, PoolId)> {
        // Where the loader's calls do not announce the first thread, its `clone` has to.
        if !POOLING.load(Relaxed) || underneath::IS_WRAPPED.load(Relaxed) && !self.watch() {
            return None;
        }
        self.classifier()
            .classify(size, frame)
            .map_err(|reason| self.withdraw(reason))
            .ok()
    }

    /// Comes every so many system calls, while the program is watched.
    fn tick(&mut self) {
        self.catch_up();
    }

    /// Says whether any memory has gone back. With `all`, it does not go by the pools' counts.
    pub fn sweep(&mut self, all: bool) -> bool {
        if DRAINING.load(Relaxed) {
            sweep::drain()
        } else {
            sweep::sweep(all)
        }
    }

    /// Current emitted code for the instruction at `address`. If it has to be emitted, `also` get
    /// theirs in the same region.
    pub fn entry(&mut self, address: u64, also: &[u64]) -> Result<u64, Declined> {
        if self.jit.regions.entry(address).is_none() && !self.adopt(address) {
            let fresh = self.jit.emit(address, also)?;
            self.reporter.describe(&self.config, &self.jit, &fresh);
        }
        self.jit.regions.entry(address).ok_or(Declined::NotInModule)
    }

    /// Makes a stored region the current code for `address`, if one is right for it. The other pools
    /// that it works on are compressed without waiting for their thresholds.
    fn adopt(&mut self, address: u64) -> bool {
        self.jit.ahead.candidates(address).iter().any(|listed| {
            let Some(stored) = self.jit.agreeable(listed) else {
                return false;
            };
            for generation in listed.generations.iter().filter(|it| !is_current(it)) {
                self.compress_as_planned(store::get(generation.0));
                if !is_current(generation) {
                    self.jit.ahead.refused.push(generation.0);
                    return false;
                }
            }
            listed.generations.iter().all(is_current) && self.jit.adopt(listed, stored).is_ok()
        })
    }

    fn report(&mut self) {
        self.observe(false);
        if self.config.save_plan.is_some() {
            _ = self.jit.text.modules.refresh();
        }
        let Self {
            config,
            reporter,
            policy,
            jit,
            plan,
            sites,
            history,
            ..
        } = self;
        reporter.report(
            config,
            &Run {
                policy,
                jit,
                plan,
                sites,
                history,
            },
        );
    }
}
