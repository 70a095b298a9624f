//! Counts all that compression costs. It keeps the time within the user's budget, and the code smaller than
//! what is saved.
//!
//! The budget is a share of what the run would have taken natively so far, and what is not spent is saved
//! up. A run that is in debt is slow to compress more. If it goes on too slowly as well, the pools that cost
//! the most for each byte that they save are expanded one by one, and tried again later.

use analysis::reason::Reason;
use emitter::PoolId;

use crate::config::MaxSlowdown;

/// What time is spent on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cost {
    /// Faults and traps, as far as the runtime's handler.
    Faults,
    /// Patching, emitting and flushing.
    Emission,
    /// Switches.
    Conversion,
    SlowAccesses,
    GenericAccesses,
    /// The jumps to and from regions, and their accesses in line.
    EmittedCode,
}

/// What it takes the kernel to deliver a fault, and to return from it.
pub const FAULT_SECONDS: f64 = 2.5e-6;
/// What a little work under the lock takes, such as freeing a block. Most of it is the lock's system calls.
pub const LOCKED_SECONDS: f64 = 2e-6;
/// The rest of the budget is left for the stakes, and for what the estimates miss.
const MARGIN: f64 = 0.65;
/// A process that saves less than this part of its memory gets that much less of the budget.
const FULL_BUDGET_FROM: f64 = 0.25;
/// No user notices this much.
const FREE_SECONDS: f64 = 0.03;
/// What pools gain against glibc, by keeping like objects together and taking memory in large steps. This is a
/// low guess: in a few noisy runs under `--mode pool`, large programs gained between nothing and 9 ns.
const CREDIT_PER_BYTE: f64 = 1.5e-9;
/// Expanding a pool undoes its saving of the peak for good, while a burst of costs often ends by itself. So
/// a pool has a *stake*: the debt that it may run up, for each byte that it saves.
const STAKE_PER_BYTE: f64 = 15e-9;
/// A smaller saving has less, since its pool may well be tried again once it has grown.
const FULL_STAKE_BYTES: f64 = (12 << 20) as f64;
/// An access gets its code once, and expanding its pool would not take that back. While nearly all costs are
/// of that kind, the debt may reach this much more for each pooled byte, up to the budget of a few seconds.
const ADVANCE_PER_BYTE: f64 = 6e-9;
const LEAST_ADVANCE: f64 = 0.05;
const SECONDS_ADVANCED: f64 = 3.0;
/// What a new pool's code is likely to cost, and how much more for each byte of code in the module that fills it. It
/// is set aside until as much has been spent.
const FIRST_COST: f64 = 0.005;
const FIRST_COST_PER_BYTE: f64 = 2e-9;
/// The emission that a run may have for its best code, whatever its debt.
const EAGER_SECONDS: f64 = 0.06;
/// The code that a small saving may have, since it is likely to grow.
const FREE_CODE_BYTES: u64 = 3 << 19;
/// The processor's pace is measured once in this many samples.
const PACE_LASTS: u32 = 100;
/// The ledger is reviewed each time that this much has been spent.
const REVIEW_EVERY: f64 = 0.002;
/// A review keeps this much of the weight of all before it, so a short burst decides nothing.
const MEMORY: f64 = 0.95;
/// A pool that has been expanded waits for as long as the run has taken, or for this long, and each time
/// for twice as long.
const LEAST_DELAY: f64 = 5.0;
/// Or until it is this many times as large, since its code then costs the same for a larger saving.
const RETRY_GROWTH: u64 = 4;
/// What a pool's compression and its expansion may come to. A retry needs that in hand, and no pool answers for
/// the others' debt before it has cost as much itself.
const TRIAL_PER_BYTE: f64 = 2e-9;

/// What to multiply emitted code's own count of its cost by. That leaves out the caches: the code takes room in
/// them, and each record gives back the bytes that it saves. Roughly fitted to noisy runs of nine large programs.
/// Cells lay side by side natively too, and their code has measured about twice as dear.
pub fn cache_factor(saved_per_object: usize, are_cells: bool) -> f64 {
    (0.3 + 54.0 / (16.0 + saved_per_object as f64)) * if are_cells { 2.0 } else { 1.0 }
}

#[derive(Clone, Copy)]
pub struct Saving {
    pub pool: PoolId,
    pub wide_bytes: u64,
    pub saved_bytes: u64,
}

/// The state of the process that a decision is about.
pub struct Standing {
    /// How long the program has run for.
    pub now: f64,
    /// The wide size of all pools.
    pub pooled_bytes: u64,
    /// The part of that in blocks, which have gained nothing by being pooled.
    pub block_bytes: u64,
    pub compressed: Vec<Saving>,
    /// What their current code takes.
    pub code_bytes: u64,
    /// The RSS, as it was not long ago.
    pub resident_bytes: u64,
}

#[derive(Clone, Copy, Default)]
struct Account {
    /// Its part of the recent costs, and of all since it was last expanded.
    charged: f64,
    charged_in_all: f64,
    expansions: i32,
    /// It is tried again at this time, or at this size.
    retry: (f64, u64),
}

#[derive(Default)]
pub struct Ledger {
    /// `None` if there is no budget.
    share: Option<f64>,
    /// Not where the user has asked for pools that are too small to pay.
    counts_bytes: bool,
    spent: [f64; 6],
    /// The native time that has passed lately, as of the last review.
    recent: f64,
    /// The part of the recent costs that goes on for as long as the program does the same.
    running: f64,
    /// The native time, and all that had been spent, at the last review.
    reviewed: [f64; 2],
    accounts: Vec<Account>,
    /// The debt that pools have been expanded for already, as far as it is not repaid.
    answered: f64,
    /// The same for the debt that has been advanced.
    advanced: f64,
    /// What has been set aside for new pools.
    promised: f64,
    /// How long instructions have lately taken against the usual, and for how many more samples that holds.
    pace: Option<f64>,
    pace_lasts: u32,
}

impl Ledger {
    pub fn new(budget: MaxSlowdown, counts_bytes: bool) -> Self {
        let share = match budget {
            MaxSlowdown::Percent(percent) => Some(percent / 100.0 * MARGIN),
            MaxSlowdown::Off => None,
        };
        Self {
            share,
            counts_bytes,
            ..Self::default()
        }
    }

    /// For the child of a `fork`, whose clock starts again.
    pub fn restart(&mut self) {
        *self = Self {
            share: self.share,
            counts_bytes: self.counts_bytes,
            ..Self::default()
        };
    }

    pub fn spent_on(&self, cost: Cost) -> f64 {
        self.spent[cost as usize]
    }

    fn total(&self) -> f64 {
        self.spent.iter().sum()
    }

    /// The estimates may come to more than the whole run.
    fn native(&self, now: f64) -> f64 {
        (now - self.total()).max(now / 8.0)
    }

    fn account(&mut self, pool: PoolId) -> &mut Account {
        let len = self.accounts.len().max(usize::from(pool) + 1);
        self.accounts.resize_with(len, Account::default);
        &mut self.accounts[usize::from(pool)]
    }

    /// `pools` are those that the time was spent for, as far as that is known.
    pub fn spend(&mut self, cost: Cost, seconds: f64, pools: &[PoolId]) {
        self.spent[cost as usize] += seconds;
        if cost != Cost::Conversion {
            self.promised = (self.promised - seconds).max(0.0);
        }
        for &pool in pools {
            let (account, part) = (self.account(pool), seconds / pools.len() as f64);
            account.charged += part;
            account.charged_in_all += part;
        }
    }

    /// Like [`Self::spend`] for a sample, which stands for so many `nanoseconds` at the usual pace.
    pub fn spend_sample(
        &mut self,
        cost: Cost,
        nanoseconds: f64,
        pools: &[PoolId],
        pace: impl FnOnce() -> f64,
    ) {
        if self.pace_lasts == 0 {
            // An interrupt may have come between.
            let now = pace().clamp(0.5, 3.0);
            (self.pace, self.pace_lasts) = (
                Some(self.pace.map_or(now, |it| (3.0 * it + now) / 4.0)),
                PACE_LASTS,
            );
        }
        self.pace_lasts -= 1;
        self.spend_running(cost, self.pace.unwrap_or(1.0) * nanoseconds / 1e9, pools);
    }

    /// Like [`Self::spend`] for a cost that goes on for as long as the program does the same.
    pub fn spend_running(&mut self, cost: Cost, seconds: f64, pools: &[PoolId]) {
        self.running += seconds;
        self.spend(cost, seconds, pools);
    }

    /// Code that was emitted for a library is gone with it, and will cost as much at the next load.
    pub fn notice_unload(&mut self) {
        self.running = self
            .running
            .max(self.accounts.iter().map(|it| it.charged).sum());
    }

    pub fn is_review_due(&self) -> bool {
        self.total() - self.reviewed[1] >= REVIEW_EVERY
    }

    /// The share of the native time that is on offer once so much `more` is saved too.
    fn share(&self, standing: &Standing, more: u64) -> f64 {
        let saved: u64 = standing.compressed.iter().map(|it| it.saved_bytes).sum();
        let part = (saved + more) as f64 / (standing.resident_bytes + saved).max(1) as f64;
        let earned = if self.counts_bytes {
            (part / FULL_BUDGET_FROM).min(1.0)
        } else {
            1.0
        };
        self.share.map_or(f64::INFINITY, |share| share * earned)
    }

    /// The budget so far, without any credit.
    fn budget(&self, standing: &Standing, more: u64) -> f64 {
        FREE_SECONDS + self.share(standing, more) * self.native(standing.now).max(f64::MIN_POSITIVE)
    }

    fn balance(&self, standing: &Standing, more: u64) -> f64 {
        self.budget(standing, more)
            + CREDIT_PER_BYTE * (standing.pooled_bytes - standing.block_bytes) as f64
            - self.total()
    }

    fn stake(&self, saved_bytes: u64, standing: &Standing) -> f64 {
        let saved = saved_bytes as f64;
        (STAKE_PER_BYTE * saved * (saved / FULL_STAKE_BYTES).min(1.0)).min(self.budget(standing, 0))
    }

    /// The pool that is to be expanded, if any, and why. The next review will see what that has done.
    pub fn review(&mut self, standing: &Standing) -> Option<(PoolId, Reason)> {
        let (native, debt) = (self.native(standing.now), -self.balance(standing, 0));
        self.recent = MEMORY * self.recent + (native - self.reviewed[0]).max(0.0);
        self.running *= MEMORY;
        self.accounts.iter_mut().for_each(|it| it.charged *= MEMORY);
        self.reviewed = [native, self.total()];
        self.answered = self.answered.min(debt).max(0.0);

        let account = |it: &Saving| {
            self.accounts
                .get(usize::from(it.pool))
                .copied()
                .unwrap_or_default()
        };
        let charged = |it: &Saving| account(it).charged;
        let price = |it: &Saving| charged(it) / (it.saved_bytes + 1) as f64;
        let (pools, all) = (
            standing.compressed.iter(),
            standing.compressed.iter().map(charged).sum::<f64>(),
        );
        // Giving up one that costs next to nothing would not help, however little it saves.
        let costly = pools
            .clone()
            .filter(|it| 4.0 * charged(it) > all / pools.len() as f64);
        let dearest = costly.max_by(|a, b| price(a).total_cmp(&price(b)))?;

        let advance = (ADVANCE_PER_BYTE * standing.pooled_bytes as f64)
            .max(LEAST_ADVANCE)
            .min(SECONDS_ADVANCED * self.share.unwrap_or(f64::INFINITY));
        let advance = if self.running < all / 5.0 {
            advance
        } else {
            self.advanced
        };
        self.advanced = advance.min(debt).max(0.0);
        let is_slow = all > self.share(standing, 0) * self.recent
            && account(dearest).charged_in_all
                > TRIAL_PER_BYTE * dearest.wide_bytes as f64 + FIRST_COST
            && debt > self.answered + advance + self.stake(dearest.saved_bytes, standing);
        let saved: u64 = pools.map(|it| it.saved_bytes).sum();
        let is_bloated = self.counts_bytes && standing.code_bytes > saved + FREE_CODE_BYTES;
        let reason = (is_slow.then_some(Reason::SlowAccesses))
            .or(is_bloated.then_some(Reason::CostlyCode))?;

        self.answered = debt.max(0.0);
        let account = self.account(dearest.pool);
        let delay = standing.now.max(LEAST_DELAY) * 2f64.powi(account.expansions);
        *account = Account {
            charged: 0.0,
            charged_in_all: 0.0,
            expansions: account.expansions + 1,
            retry: (standing.now + delay, RETRY_GROWTH * dearest.wide_bytes),
        };
        Some((dearest.pool, reason))
    }

    /// The pool that the last review named stays compressed after all, so its next retry is no later for that.
    pub fn overrule(&mut self, pool: PoolId) {
        self.account(pool).expansions -= 1;
    }

    /// Whether there is time for compressing a pool of this size, whose site is in a module with so much code.
    pub fn admits(
        &mut self,
        pool: PoolId,
        wide_bytes: u64,
        text_bytes: u64,
        standing: &Standing,
    ) -> bool {
        let first_cost = FIRST_COST + FIRST_COST_PER_BYTE * text_bytes as f64;
        let (balance, account) = (
            self.balance(standing, wide_bytes / 2) - self.promised - first_cost,
            *self.account(pool),
        );
        let is_admitted = if account.expansions == 0 {
            // It may well save half. The larger it is, the less it has to answer for other pools' debt.
            let forgiven = self.answered.min(2.0 * STAKE_PER_BYTE * wide_bytes as f64);
            balance + forgiven + self.stake(wide_bytes / 2, standing) >= 0.0
        } else {
            (standing.now >= account.retry.0 || wide_bytes >= account.retry.1)
                && balance >= TRIAL_PER_BYTE * wide_bytes as f64
        };
        self.promised += if is_admitted { first_cost } else { 0.0 };
        is_admitted
    }

    /// Whether emitting the best code at once has become more than the run can afford.
    pub fn is_emission_costly(&self, standing: &Standing) -> bool {
        self.spent_on(Cost::Emission) > EAGER_SECONDS && self.balance(standing, 0) < 0.0
    }
}

#[cfg(test)]
mod tests;
