//! Tells the ledger what is spent, and does what it decides.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use emitter::PoolId;

use super::{Engine, locked};
use crate::host::meter;
use crate::policy::code::SAMPLE_PERIOD;
use crate::policy::ledger::{Cost, Saving, Standing, cache_factor};
use crate::store::{self, Handle};

/// A program that has stopped growing is still looked at, after this many system calls.
const CALLS_BETWEEN_TICKS: u32 = 256;

static CALLS: AtomicU32 = AtomicU32::new(0);

/// A call may be lost in a race, which only moves the next tick.
pub fn count_system_call() {
    let calls = CALLS.load(Relaxed).wrapping_add(1);
    CALLS.store(calls, Relaxed);
    if calls.is_multiple_of(CALLS_BETWEEN_TICKS) {
        locked(Engine::tick);
    }
}

/// Charges this thread's meter, and takes a sample if that has run out. `code` is where in emitted
/// code the thread is, and `touched` what it is about to touch.
#[inline]
pub fn meter(cost: Cost, nanoseconds: i32, code: u64, touched: u64) {
    if meter::charge(nanoseconds) {
        locked(|engine| engine.sample(cost, code, touched));
    }
}

fn pooled_bytes() -> u64 {
    store::all().map(Handle::wide_bytes).sum()
}

impl Engine {
    /// Counts the time that `work` takes, less what it counts itself.
    pub fn timed<T>(
        &mut self,
        cost: Cost,
        pools: &[PoolId],
        work: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let (start, outer) = (
            self.clock.thread_seconds(),
            std::mem::take(&mut self.timed_within),
        );
        let result = work(self);
        let seconds = (self.clock.thread_seconds() - start).max(0.0);
        self.policy
            .ledger
            .spend(cost, (seconds - self.timed_within).max(0.0), pools);
        self.timed_within = outer + seconds;
        result
    }

    fn sample(&mut self, cost: Cost, code: u64, touched: u64) {
        // Varied, so that the samples do not keep step with a loop.
        meter::set(self.random.i32(SAMPLE_PERIOD / 2..SAMPLE_PERIOD * 3 / 2));
        let Some(place) = self.jit.region_at(code) else {
            return;
        };
        let pool = store::containing(touched).filter(|pool| pool.generation().is_some());
        let mut pools = pool.map_or_else(
            || self.jit.regions.pools_of(place).to_vec(),
            |pool| vec![pool.id],
        );
        pools.retain(|&pool| store::get(pool).generation().is_some());
        let layouts = pools
            .iter()
            .filter_map(|&it| store::get(it).generation())
            .map(|it| &it.layout);
        let saved = layouts
            .map(|it| it.stride() - it.record_bytes())
            .sum::<usize>()
            / pools.len().max(1);
        let factor = if cost == Cost::EmittedCode && !pools.is_empty() {
            cache_factor(saved)
        } else {
            1.0
        };
        (self.policy.ledger).spend_sample(cost, factor * f64::from(SAMPLE_PERIOD), &pools, || {
            self.clock.pace()
        });
        let mut news = None;
        if let Some((pool, (_, offset))) = pool.and_then(|pool| Some((pool, pool.locate(touched)?)))
            && let Some((exit, _)) = self.jit.regions.exit_before(place, code)
            && cost == Cost::GenericAccesses
        {
            let address = exit.original;
            news = Some(self.jit.facts.learn_sample(address, pool.id, offset));
        }
        let is_current = !self.jit.regions.get(place).retired;
        if cost != Cost::SlowAccesses {
            self.jit.count_sample(place, news);
        }
        if is_current {
            self.jit.regions.pass(self.threads.current());
        }
        self.review_costs();
    }

    fn standing(&mut self) -> Standing {
        self.jit.tiers.pooled_bytes = pooled_bytes();
        let compressed = store::all().filter(|pool| pool.generation().is_some());
        Standing {
            now: self.clock.seconds(),
            pooled_bytes: self.jit.tiers.pooled_bytes,
            compressed: compressed
                .map(|pool| Saving {
                    pool: pool.id,
                    wide_bytes: pool.wide_bytes(),
                    saved_bytes: pool.wide_bytes() - pool.bytes_in_use(),
                })
                .collect(),
            code_bytes: self.jit.regions.current_bytes(),
        }
    }

    pub fn review_costs(&mut self) {
        if !self.policy.ledger.is_review_due() {
            return;
        }
        let standing = self.standing();
        if self.policy.ledger.is_emission_costly(&standing) {
            self.jit.tiers.economise();
        }
        if let Some((pool, reason)) = self.policy.ledger.review(&standing) {
            self.expand_for(store::get(pool), None);
            self.policy.set_waiting(pool, Some(reason));
        }
    }

    /// Does what has been put off, as far as it is due.
    pub(super) fn catch_up(&mut self) {
        for pool in store::all() {
            if self.policy.waits(pool.id).is_some() {
                self.compress_if_admitted(pool);
            }
        }
    }

    /// Notes what is saved now, for the report.
    pub(super) fn observe(&mut self, has_switched: bool) {
        if self.config.wants_report() {
            self.history.peaks.observe(&self.jit, has_switched);
        }
    }

    /// `pool` is about to grow.
    pub(super) fn review(&mut self, pool: Handle) {
        if self.config.wants_report() && self.history.peaks.is_due(pooled_bytes()) {
            self.observe(false);
        }
        let is_small = |pool: &Handle| {
            pool.generation().is_none() && self.policy.is_small(pool.id, pool.wide_bytes())
        };
        if is_small(&pool) {
            let mut small: Vec<Handle> = store::all().filter(is_small).collect();
            if self
                .policy
                .are_small_pools_ripe(small.iter().map(|it| it.wide_bytes()).sum())
            {
                small.sort_unstable_by_key(|it| std::cmp::Reverse(it.wide_bytes()));
                small
                    .into_iter()
                    .for_each(|it| self.compress_if_admitted(it));
            }
        } else if pool.generation().is_none() && self.policy.is_ripe(pool.id, pool.wide_bytes()) {
            self.compress_if_admitted(pool);
        }
    }

    fn compress_if_admitted(&mut self, pool: Handle) {
        let waited = self.policy.waits(pool.id);
        self.policy.set_waiting(pool.id, None);
        if pool.generation().is_some() || self.policy.obstacle(pool.id).is_some() {
            return;
        }
        let standing = self.standing();
        match self
            .policy
            .ledger
            .admits(pool.id, pool.wide_bytes(), &standing)
        {
            true => self.compress(pool),
            false => (self.policy).set_waiting(pool.id, waited.or(Some(Reason::OverBudget))),
        }
    }
}
