//! Wires the layers together behind the one lock: it asks the policy, has the store or the JIT act,
//! and tells the others.

pub mod accounts;
pub mod blocks;
pub mod chunks;
pub mod holds;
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
use crate::os::{lock, room, sys};
use crate::plan::Planned;
use crate::policy::Policy;
use crate::policy::memory::{CONVERTED_AT_TICK, SWEPT_AT_ONCE};
use crate::policy::stress::Stress;
use crate::program::Mapped;
use crate::report::{History, Reporter, Run};
use crate::store::{self, Handle, Store};

/// A process that has less address space left than this needs it for more than fresh stats.
const ROOM_FOR_STATS: u64 = 2 << 20;

pub struct Engine {
    pub config: Config,
    pub clock: Clock,
    pub policy: Policy,
    pub threads: Threads,
    pub actions: Actions,
    pub jit: Jit,
    pub history: History,
    pub chunks: chunks::Chunks,
    /// The parts of the runtime's own file, if the next program is to have it too.
    pub image: Option<Vec<Mapped>>,
    store: Store,
    plan: Planned,
    sites: Sites,
    reporter: Reporter,
    stress: Option<Stress>,
    random: fastrand::Rng,
    /// The seconds that have been counted so far within the work that is being timed.
    timed_within: f64,
    /// When the cgroups were last looked at, and whether memory was scarce.
    scarcity: (f64, bool),
    /// When the RSS was last read, and what it was.
    resident: (f64, u64),
    /// By the wall clock.
    ticked_at: f64,
}

static ENGINE: AtomicPtr<Engine> = AtomicPtr::new(std::ptr::null_mut());
static WANTS_REPORT: AtomicBool = AtomicBool::new(false);

/// # Safety
/// No other thread may exist.
pub unsafe fn install(
    config: Config,
    clock: Clock,
    plan: Option<Plan>,
    image: Option<Vec<Mapped>>,
) {
    WANTS_REPORT.store(config.wants_report(), Relaxed);
    let pools = plan.iter().flat_map(|it| &it.pools);
    let layouts = pools.filter(|it| it.is_compressed()).count();
    let policy = Policy::new(&config, rewritten::program().is_some(), layouts);
    let now = sys::seconds();
    let engine = Engine {
        store: Store::new(config.index_bytes(), policy.waits_for_maturity()),
        plan: Planned::new(plan, &config),
        jit: Jit::new(&config, table::busiest),
        reporter: Reporter::new(&config, now),
        stress: config.stress.map(stress::start),
        history: History::new(now),
        chunks: Default::default(),
        random: fastrand::Rng::with_seed(0),

        timed_within: 0.0,
        scarcity: (f64::NEG_INFINITY, false),
        resident: (f64::NEG_INFINITY, 0),
        ticked_at: f64::NEG_INFINITY,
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
    blocks::stacks::protect_own_stack();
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
    lock::hold(|| {
        // SAFETY: we hold the lock, and nothing that takes it runs before `install`.
        let engine = unsafe { &mut *ENGINE.load(Relaxed) };
        // The program's filter need not allow even a look at the clock.
        let start = (!SEALED.load(Relaxed)).then(sys::seconds);
        let result = work(engine);
        if let Some(start) = start {
            engine.end_pause(start);
        }
        result
    })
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
        locked(|engine| {
            engine.report();
            engine.reporter.leave_seat();
        });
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

    /// Comes every so many system calls, while the program is watched. Says whether it has left work undone.
    fn tick(&mut self) -> bool {
        self.reporter.notice_vacancy();
        if !POOLING.load(Relaxed) {
            return false;
        }
        self.ticked_at = self.clock.wall_seconds();
        let is_settled = |it: &Handle| it.is_wide() && self.policy.stays_wide_for_good(it.id);
        store::all().filter(is_settled).for_each(Handle::pin);
        chunks::review_holds(self);
        blocks::trials::visit(self);
        self.return_memory();
        if self.chunks.have_backlog() {
            chunks::work_off(self, CONVERTED_AT_TICK);
        } else {
            self.catch_up();
        }
        self.chunks.have_backlog() || sweep::is_overdue()
    }

    /// Gives the kernel about this many bytes of the pools' free pages. Says whether there were any.
    pub fn sweep(&mut self, bytes: u64) -> bool {
        if DRAINING.load(Relaxed) {
            sweep::drain()
        } else {
            blocks::supply::purge_all(self) | sweep::sweep(&mut self.store, bytes)
        }
    }

    /// Sweeps if more has been freed than is likely to be wanted again soon.
    pub fn return_memory(&mut self) {
        let (reused, now) = (sweep::take_reused_bytes(), self.clock.wall_seconds());
        sweep::keep(
            self.policy
                .reserve
                .bytes(reused, store::pooled_bytes(), now),
        );
        if sweep::is_overdue() {
            self.sweep(SWEPT_AT_ONCE);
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

    fn with_reporter<T>(&mut self, work: impl FnOnce(&mut Reporter, &Run) -> T) -> T {
        let run = Run {
            config: &self.config,
            policy: &self.policy,
            store: &self.store,
            jit: &self.jit,
            plan: &self.plan,
            sites: &self.sites,
            history: &self.history,
        };
        work(&mut self.reporter, &run)
    }

    /// The lock, which was taken at `start`, is about to be released.
    #[inline(never)]
    fn end_pause(&mut self, start: f64) {
        let now = sys::seconds();
        self.history.count_pause(now - start);
        if self.with_reporter(|reporter, run| reporter.keep_up(run, start, now)) {
            self.refresh_stats();
            let end = sys::seconds();
            self.history.count_pause(end - start);
            self.with_reporter(|reporter, run| reporter.reschedule(run, now, end));
        }
    }

    #[cold]
    fn refresh_stats(&mut self) {
        let is_wanted = self.reporter.take_seat(false) && self.config.stats.is_some();
        if is_wanted && room::has(ROOM_FOR_STATS) {
            self.observe(false);
            self.with_reporter(Reporter::refresh);
        }
    }

    fn report(&mut self) {
        if self.reporter.take_seat(true) {
            self.observe(false);
            if self.config.save_plan.is_some() {
                _ = self.jit.text.modules.refresh();
            }
            self.with_reporter(Reporter::report);
        }
    }
}
