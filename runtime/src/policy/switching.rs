//! When a pool is compressed, and when it is given up.

use analysis::reason::Reason;
use emitter::PoolId;

use crate::config::{Config, Mode};

/// Pointers into a pool this large are too common to be outliers.
const LARGE_POOL: u64 = 256 << 10;
/// The windows that one word may spend on stored values that are no addresses.
const MAX_STRAYS: u8 = 16;
/// A word is raw well before this, so only a demand that no layout meets gets here.
const MAX_WIDENINGS: u8 = 24;
/// The widenings in all that a process has before pools smaller than [`YOUNG_POOL`] stay wide.
const EAGER_WIDENINGS: u64 = 64;
/// A threshold below this lets a pool be compressed within its first page.
const EAGER_THRESHOLD: u64 = 4 << 10;
const YOUNG_POOL: u64 = 128 << 10;
/// Faults in current code that teach nothing, before their pool is expanded.
const MAX_FRUITLESS: u32 = 8;
/// Blocks of varying size are text unless one word in this many is a pointer.
const POINTER_SHARE: usize = 256;
/// A planned layout may cost one part in this many of all pools' memory.
const PLAN_TOLERANCE: u64 = 12;

/// The governor looks at a pool after this many slow accesses.
const GOVERN_EVERY: u64 = 1 << 16;
/// What it takes a fault and an access by the slow path to cost, in seconds.
const FAULT_COST: f64 = 4e-6;
const SLOW_ACCESS_COST: f64 = 80e-9;
/// What all pools together may spend on those. Beyond it, each may only spend a price for every
/// byte that it saves.
const FREE_SECONDS: f64 = 0.03;
const AFFORDABLE_SHARE: f64 = 0.1;
const SECONDS_PER_BYTE: f64 = 4e-9;

pub struct Policy {
    mode: Mode,
    threshold: u64,
    /// Planned pools are compressed from their first object.
    skips_threshold: bool,
    is_stressed: bool,
    accounts: Vec<Account>,
    widenings: u64,
    /// Why no pool will be compressed any more.
    pub gave_up: Option<Reason>,
}

/// What has been observed of one pool.
#[derive(Clone, Default)]
struct Account {
    stays_wide: Option<Reason>,
    has_planned_layout: bool,
    /// Faults that emitted nothing.
    slow_faults: u64,
    /// The last instruction and epoch of a fault that changed nothing, and how often it recurred.
    fruitless: ([u64; 2], u32),
    /// By word.
    widenings: Vec<u8>,
}

/// What the governor weighs: the slow accesses of all pools, and one pool's against its saving.
#[derive(Clone, Copy)]
pub struct Load {
    pub all_slow_accesses: u64,
    pub slow_accesses: u64,
    pub saved_bytes: u64,
}

impl Policy {
    pub fn new(config: &Config, is_rewritten: bool) -> Self {
        Self {
            mode: config.mode,
            threshold: config.threshold,
            // A rewritten file may be given any input, so it waits unless it is told not to.
            skips_threshold: config.planned_layouts
                && (config.mode == Mode::Static || !is_rewritten),
            is_stressed: config.stress.is_some(),
            accounts: Vec::new(),
            widenings: 0,
            gave_up: None,
        }
    }

    fn account(&mut self, id: PoolId) -> &mut Account {
        let len = self.accounts.len().max(usize::from(id) + 1);
        self.accounts.resize_with(len, Account::default);
        &mut self.accounts[usize::from(id)]
    }

    pub fn stays_wide(&self, id: PoolId) -> Option<Reason> {
        self.accounts.get(usize::from(id))?.stays_wide
    }

    /// A lasting reason is never replaced.
    pub fn set_wide(&mut self, id: PoolId, reason: Option<Reason>) {
        let stays_wide = &mut self.account(id).stays_wide;
        *stays_wide = stays_wide.filter(|it| it.is_lasting()).or(reason);
    }

    pub fn set_planned_layout(&mut self, id: PoolId) {
        self.account(id).has_planned_layout = true;
    }

    pub fn has_planned_layout(&self, id: PoolId) -> bool {
        (self.accounts.get(usize::from(id))).is_some_and(|it| it.has_planned_layout)
    }

    /// What forbids compressing a pool, whatever its size.
    pub fn obstacle(&self, id: PoolId) -> Option<Reason> {
        let lacks_plan = self.mode == Mode::Static && !self.has_planned_layout(id);
        ((self.mode == Mode::Pool).then_some(Reason::PoolMode))
            .or(self.stays_wide(id).filter(|reason| reason.is_lasting()))
            .or(self.gave_up)
            .or(lacks_plan.then_some(Reason::NotPlanned))
    }

    pub fn why_wide(&self, id: PoolId) -> Reason {
        (self.obstacle(id).or(self.stays_wide(id))).unwrap_or(Reason::BelowThreshold)
    }

    pub fn is_ripe(&self, id: PoolId, wide_bytes: u64) -> bool {
        wide_bytes >= self.threshold && !self.is_too_young(wide_bytes)
            || self.skips_threshold && self.has_planned_layout(id)
    }

    /// A layout that is chosen from a few objects mostly widens, and a large program at a threshold
    /// near zero would do little else. So once it has had its share, small pools wait to grow.
    fn is_too_young(&self, wide_bytes: u64) -> bool {
        self.widenings > EAGER_WIDENINGS
            && self.threshold < EAGER_THRESHOLD
            && wide_bytes < YOUNG_POOL
    }

    /// Whether pools are large by the time that they are compressed.
    pub fn waits_for_maturity(&self) -> bool {
        Self::is_large(self.threshold) && !self.skips_threshold
    }

    pub fn is_large(wide_bytes: u64) -> bool {
        wide_bytes >= LARGE_POOL
    }

    pub fn is_text(pointers: usize, words: usize) -> bool {
        pointers * POINTER_SHARE < words
    }

    pub fn affords_strays(windows: u8) -> bool {
        windows <= MAX_STRAYS
    }

    /// The largest planned record for objects that call for `needed` bytes, where the other pools
    /// come to `others` for each of them.
    pub fn largest_planned_record(needed: u64, others: u64) -> u64 {
        needed + (needed + others) / PLAN_TOLERANCE
    }

    /// The word at `offset` has to widen. An error is why its pool is expanded instead.
    pub fn count_widening(
        &mut self,
        id: PoolId,
        offset: usize,
        wide_bytes: u64,
    ) -> Result<(), Reason> {
        self.widenings += 1;
        if !self.is_stressed && self.is_too_young(wide_bytes) && !self.is_ripe(id, wide_bytes) {
            return Err(Reason::BelowThreshold);
        }
        let counts = &mut self.account(id).widenings;
        counts.resize(counts.len().max(offset / 8 + 1), 0);
        counts[offset / 8] = counts[offset / 8].saturating_add(1);
        (counts[offset / 8] <= MAX_WIDENINGS)
            .then_some(())
            .ok_or(Reason::Instruction)
    }

    /// A `fault` has taught nothing. An error is why its pool is expanded.
    pub fn count_fruitless(&mut self, id: PoolId, fault: [u64; 2]) -> Result<(), Reason> {
        let last = &mut self.account(id).fruitless;
        *last = (fault, if last.0 == fault { last.1 + 1 } else { 1 });
        (last.1 <= MAX_FRUITLESS)
            .then_some(())
            .ok_or(Reason::Instruction)
    }

    pub fn count_slow_fault(&mut self, id: PoolId) {
        self.account(id).slow_faults += 1;
    }

    #[inline]
    pub fn is_time_to_govern(slow_accesses: u64) -> bool {
        slow_accesses.is_multiple_of(GOVERN_EVERY)
    }

    /// An error says that the pool's accesses cost more time than its memory is worth.
    pub fn govern(&mut self, id: PoolId, load: Load, seconds: f64) -> Result<(), Reason> {
        let cost = |accesses: u64, faults: u64| {
            accesses as f64 * SLOW_ACCESS_COST + faults as f64 * FAULT_COST
        };
        let all_faults = self.accounts.iter().map(|it| it.slow_faults).sum();
        let is_affordable = cost(load.all_slow_accesses, all_faults)
            <= FREE_SECONDS + AFFORDABLE_SHARE * seconds
            || cost(load.slow_accesses, self.account(id).slow_faults)
                <= load.saved_bytes as f64 * SECONDS_PER_BYTE;
        is_affordable.then_some(()).ok_or(Reason::SlowAccesses)
    }
}
