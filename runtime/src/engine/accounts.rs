//! Tells the ledger what is spent, and does what it decides.

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use emitter::PoolId;

use super::{Engine, locked};
use crate::host::maps::Resident;
use crate::host::{cgroup, meter};
use crate::policy::code::SAMPLE_PERIOD;
use crate::policy::ledger::{Cost, Saving, Standing, cache_factor};
use crate::policy::memory::is_scarce;
use crate::store::{self, Handle, pooled_bytes, touched};

/// A program that has stopped growing is still looked at, after this many system calls. After fewer if there is
/// work to do.
const CALLS_BETWEEN_TICKS: i32 = 256;
const CALLS_BETWEEN_BUSY_TICKS: i32 = 4;

/// The seconds for which a look at the cgroups holds.
const SCARCITY_LASTS: f64 = 0.1;

/// The same for the RSS, in CPU time.
const RESIDENT_LASTS: f64 = 0.05;

static CALLS_LEFT: AtomicI32 = AtomicI32::new(CALLS_BETWEEN_TICKS);

/// A call may be lost in a race, which only moves the next tick.
pub fn count_system_call() {
    let left = match CALLS_LEFT.load(Relaxed) {
        left @ 1.. => left - 1,
        _ if locked(Engine::tick) => CALLS_BETWEEN_BUSY_TICKS,
        _ => CALLS_BETWEEN_TICKS,
    };
    CALLS_LEFT.store(left, Relaxed);
}

/// Charges this thread's meter, and takes a sample if that has run out. `code` is where in emitted
/// code the thread is, and `touched` what it is about to touch.
#[inline]
pub fn meter(cost: Cost, nanoseconds: i32, code: u64, touched: u64) {
    if meter::charge(nanoseconds) {
        locked(|engine| engine.sample(cost, code, touched));
    }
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
            cache_factor(saved, pools.iter().any(|&it| store::get(it).has_blocks()))
        } else {
            1.0
        };
        (self.policy.ledger).spend_sample(cost, factor * f64::from(SAMPLE_PERIOD), &pools, || {
            self.clock.pace()
        });
        let mut news = None;
        let object = pool.and_then(|pool| Some((pool, pool.locate(touched)?)));
        if let Some((pool, (_, offset))) = object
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
        // An operand may take in several fields, and few objects have an exception in any.
        if let Some((pool, (index, _))) = object
            && self.store.exceptions(pool).are_in(index)
        {
            self.count_exception(pool, f64::from(SAMPLE_PERIOD) / 1e9);
        }
        self.review_costs();
    }

    /// Estimates how many cells take memory, in each pool of blocks that it may matter for.
    fn survey_blocks(&self) {
        let matters =
            |pool: &Handle| pool.has_blocks() && (pool.generation().is_some() || !pool.is_pinned());
        store::all()
            .filter(matters)
            .for_each(|pool| touched::keep_up(&self.store, pool));
    }

    pub(super) fn standing(&mut self) -> Standing {
        let now = self.clock.seconds();
        if !(self.resident.0..self.resident.0 + RESIDENT_LASTS).contains(&now) {
            self.resident = (now, Resident::read().now);
            self.survey_blocks();
        }
        self.jit.tiers.pooled_bytes = pooled_bytes();
        let compressed = store::all().filter(|pool| pool.generation().is_some());
        let record_bytes = |pool: Handle| {
            pool.generation()
                .map_or(0, |it| it.layout.record_bytes() as u64)
        };
        Standing {
            now,
            resident_bytes: self.resident.1,
            pooled_bytes: self.jit.tiers.pooled_bytes,
            block_bytes: (compressed
                .clone()
                .filter(|it| it.has_blocks())
                .map(Handle::wide_bytes)
                .sum::<u64>())
            .min(self.jit.tiers.pooled_bytes),
            compressed: compressed
                .map(|pool| Saving {
                    pool: pool.id,
                    wide_bytes: pool.wide_bytes(),
                    saved_bytes: (pool.wide_bytes() - pool.filled() * record_bytes(pool))
                        .saturating_sub(self.store.exceptions(pool).bytes()),
                })
                .collect(),
            code_bytes: self.jit.regions.current_bytes(),
        }
    }

    /// Whether the process is so near a cgroup's limit that nothing may be expanded for speed.
    pub fn is_memory_scarce(&mut self) -> bool {
        let (now, (since, was_scarce)) = (self.clock.wall_seconds(), self.scarcity);
        if now < since + SCARCITY_LASTS {
            return was_scarce;
        }
        let saved = store::all()
            .map(|it| it.wide_bytes().saturating_sub(it.bytes_in_use()))
            .sum();
        let limits = cgroup::limits();
        self.scarcity = (
            now,
            limits.iter().any(|it| is_scarce(it.bytes, it.used, saved)),
        );
        self.scarcity.1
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
            if reason == Reason::SlowAccesses && self.is_memory_scarce() {
                return self.policy.ledger.overrule(pool);
            }
            self.expand_for(store::get(pool), None);
            let is_held = self.chunks.holds.are_kernels(store::get(pool));
            self.policy.set_waiting(
                pool,
                Some(if is_held { Reason::SystemCall } else { reason }),
            );
        }
    }

    /// Compresses the largest waiting pool that there is time for. One at a time, so that no pause is long.
    pub(super) fn catch_up(&mut self) {
        let mut waiting: Vec<Handle> = store::all()
            .filter(|it| self.policy.waits(it.id).is_some())
            .collect();
        if let Some(standing) = (!waiting.is_empty()).then(|| self.standing()) {
            waiting.sort_unstable_by_key(|it| std::cmp::Reverse(it.wide_bytes()));
            _ = (waiting.into_iter()).any(|pool| self.compress_if_admitted(pool, &standing));
        }
    }

    /// Notes what is saved now, for the report.
    pub(super) fn observe(&mut self, has_switched: bool) {
        if self.config.wants_report() {
            self.survey_blocks();
            self.history.peaks.observe(&self.jit, has_switched);
        }
    }

    /// `pool` is about to grow.
    pub(super) fn review(&mut self, pool: Handle) {
        if self.config.wants_report() && self.history.peaks.is_due() {
            self.observe(false);
        }
        let is_small = |pool: &Handle| {
            pool.generation().is_none() && self.policy.is_small(pool.id, pool.wide_bytes())
        };
        let mut due = Vec::new();
        if is_small(&pool) && self.policy.waits(pool.id).is_none() {
            due.extend(store::all().filter(is_small));
            if !(self.policy).are_small_pools_ripe(due.iter().map(|it| it.wide_bytes()).sum()) {
                due.clear();
            }
        } else if pool.generation().is_none() && self.policy.is_ripe(pool.id, pool.wide_bytes()) {
            if self.policy.obstacle(pool.id).is_none() {
                let standing = self.standing();
                self.compress_if_admitted(pool, &standing);
            }
            return;
        }
        for pool in due {
            let waits = self.policy.waits(pool.id).or(Some(Reason::OverBudget));
            self.policy.set_waiting(pool.id, waits);
        }
        self.catch_up();
    }

    /// Says whether it has had a try.
    pub(super) fn compress_if_admitted(&mut self, pool: Handle, standing: &Standing) -> bool {
        let waited = self.policy.waits(pool.id);
        self.policy.set_waiting(pool.id, None);
        if pool.generation().is_some()
            || pool.is_on_trial()
            || self.policy.obstacle(pool.id).is_some()
        {
            return false;
        }
        let site = self
            .sites
            .origins
            .get(&pool.id)
            .and_then(|it| it.sites.first());
        let mut modules = self.jit.text.modules.all.iter();
        let module = modules.find(|module| site.is_some_and(|site| site.module == module.name()));
        let text_bytes = module.map_or(0, |it| it.text.end - it.text.start);
        let is_admitted =
            (self.policy.ledger).admits(pool.id, pool.wide_bytes(), text_bytes, standing)
                || waited != Some(Reason::CostlyCode) && self.is_memory_scarce();
        match is_admitted {
            true => self.compress(pool),
            false => (self.policy).set_waiting(pool.id, waited.or(Some(Reason::OverBudget))),
        }
        is_admitted
    }
}
