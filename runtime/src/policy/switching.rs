//! When a pool is compressed, and when it is given up.

use analysis::reason::Reason;
use emitter::PoolId;

use super::hops::Debt;
use super::ledger::Ledger;
use super::memory::{Heap, Reserve};
use crate::config::{Config, Mode};

/// Pointers into a pool this large are too common to be outliers.
const LARGE_POOL: u64 = 256 << 10;
/// The windows that one word may spend on stored values that are no addresses.
const MAX_STRAYS: u8 = 16;
/// The numbers but zero that a layout may have for constants.
const MAX_CONSTANTS: usize = 5;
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
/// An object that misfits this often in a row is unlike the others, if there are this many bytes of them.
const LONE_MISFITS: u8 = 8;
const LONE_AMONG: u64 = 16 << 20;
/// Converting this many bytes takes as long as one fault on a chunk that is held wide.
const BYTES_FOR_A_TOUCH: u64 = 4 << 10;
/// Links are near if less than one in so many leads further than this in the wide view.
const FAR_SHARE: u64 = 8;
const NEAR_BYTES: u64 = 2 << 10;
/// In a plan with more layouts than this, most are for a parser's state and its like: a few objects, and
/// much code. So they wait until they are large.
const FEW_LAYOUTS: usize = 16;
/// A planned layout may cost one part in this many of all pools' memory.
const PLAN_TOLERANCE: u64 = 12;

/// Pools of one part in this many of the threshold are compressed too, once they come to so many thresholds
/// together.
const SMALL_POOL_SHARE: u64 = 8;
const SMALL_POOLS_TOGETHER: u64 = 4;

pub struct Policy {
    mode: Mode,
    threshold: u64,
    /// Planned pools are compressed from this size instead.
    planned_threshold: Option<u64>,
    is_stressed: bool,
    accounts: Vec<Account>,
    widenings: u64,
    pub ledger: Ledger,
    pub reserve: Reserve,
    pub heap: Heap,
    /// Why no pool will be compressed any more.
    pub gave_up: Option<Reason>,
}

/// What has been observed of one pool.
#[derive(Clone, Default)]
struct Account {
    stays_wide: Option<Reason>,
    has_planned_layout: bool,
    /// Why the ledger has it wait.
    waits: Option<Reason>,
    /// The last instruction and epoch of a fault that changed nothing, and how often it recurred.
    fruitless: ([u64; 2], u32),
    /// The last object that misfitted, and how often in a row.
    misfits: (u64, u8),
    /// By word.
    widenings: Vec<u8>,
    exceptions: Debt,
}

impl Policy {
    pub fn new(config: &Config, is_rewritten: bool, layouts: usize) -> Self {
        // A rewritten file may be given any input, so it waits unless it is told not to.
        let skips_threshold =
            config.planned_layouts && (config.mode == Mode::Static || !is_rewritten);
        Self {
            mode: config.mode,
            threshold: config.threshold,
            planned_threshold: skips_threshold.then_some(if layouts > FEW_LAYOUTS {
                LARGE_POOL
            } else {
                0
            }),
            is_stressed: config.stress.is_some(),
            accounts: Vec::new(),
            widenings: 0,
            ledger: Ledger::new(
                config.max_slowdown,
                Self::is_large(config.threshold) && config.stress.is_none(),
            ),
            reserve: Reserve::default(),
            heap: Heap::default(),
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

    pub fn stays_wide_for_good(&self, id: PoolId) -> bool {
        self.obstacle(id).is_some_and(|it| it != Reason::NotPlanned)
    }

    pub fn why_wide(&self, id: PoolId) -> Reason {
        (self.obstacle(id).or(self.waits(id)).or(self.stays_wide(id)))
            .unwrap_or(Reason::BelowThreshold)
    }

    pub fn is_ripe(&self, id: PoolId, wide_bytes: u64) -> bool {
        wide_bytes >= self.threshold && !self.is_too_young(wide_bytes)
            || self.planned_threshold.is_some_and(|it| wide_bytes >= it)
                && self.has_planned_layout(id)
    }

    /// A layout that is chosen from a few objects mostly widens, and a large program at a threshold
    /// near zero would do little else. So once it has had its share, small pools wait to grow.
    fn is_too_young(&self, wide_bytes: u64) -> bool {
        self.widenings > EAGER_WIDENINGS
            && self.threshold < EAGER_THRESHOLD
            && wide_bytes < YOUNG_POOL
    }

    /// Whether planned pools are compressed from their first object.
    pub fn skips_threshold(&self) -> bool {
        self.planned_threshold == Some(0)
    }

    /// Whether pools are large by the time that they are compressed.
    pub fn waits_for_maturity(&self) -> bool {
        Self::is_large(self.threshold) && !self.skips_threshold()
    }

    pub fn is_large(wide_bytes: u64) -> bool {
        wide_bytes >= LARGE_POOL
    }

    pub fn is_text(pointers: usize, words: usize) -> bool {
        pointers * POINTER_SHARE < words
    }

    /// A loop over an array in a node needs code for each different constant, and then a field is cheaper.
    pub fn affords_constants(numbers: usize) -> bool {
        numbers <= MAX_CONSTANTS
    }

    /// Whether links of these `lengths` stay within what the processor fetches by itself.
    pub fn are_near(lengths: impl Iterator<Item = u64>) -> bool {
        let (far, all) = lengths.fold((0, 0), |(far, all), it| {
            (far + u64::from(it > NEAR_BYTES), all + 1)
        });
        far * FAR_SHARE < all
    }

    pub fn affords_strays(windows: u8) -> bool {
        windows <= MAX_STRAYS
    }

    /// The largest planned record for objects that call for `needed` bytes, where the other pools
    /// come to `others` for each of them.
    pub fn largest_planned_record(needed: u64, others: u64) -> u64 {
        needed + (needed + others) / PLAN_TOLERANCE
    }

    /// A store to `object` does not fit. If its chunk is to be held wide, so that the others need not grow with
    /// it, returns for how many faults. By then those have cost what the widening would have.
    pub fn sets_aside(&mut self, id: PoolId, object: u64, wide_bytes: u64) -> Option<u64> {
        let last = &mut self.account(id).misfits;
        *last = (
            object,
            if last.0 == object {
                last.1.saturating_add(1)
            } else {
                1
            },
        );
        (last.1 == LONE_MISFITS && wide_bytes >= LONE_AMONG)
            .then_some(wide_bytes / BYTES_FOR_A_TOUCH)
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

    /// An exception has taken so many `seconds`. Says whether its pool should keep its hops.
    pub fn bears_exception(&mut self, id: PoolId, seconds: f64, now: f64) -> bool {
        self.account(id).exceptions.bears(seconds, now)
    }

    /// A `fault` has taught nothing. An error is why its pool is expanded.
    pub fn count_fruitless(&mut self, id: PoolId, fault: [u64; 2]) -> Result<(), Reason> {
        let last = &mut self.account(id).fruitless;
        *last = (fault, if last.0 == fault { last.1 + 1 } else { 1 });
        (last.1 <= MAX_FRUITLESS)
            .then_some(())
            .ok_or(Reason::Instruction)
    }

    pub fn set_waiting(&mut self, id: PoolId, reason: Option<Reason>) {
        self.account(id).waits = reason;
    }

    pub fn waits(&self, id: PoolId) -> Option<Reason> {
        self.accounts.get(usize::from(id))?.waits
    }

    /// Whether a pool is below the threshold, but worth compressing if there are many of its kind.
    pub fn is_small(&self, id: PoolId, wide_bytes: u64) -> bool {
        let least = (self.threshold / SMALL_POOL_SHARE).max(2 * LARGE_POOL);
        (least..self.threshold).contains(&wide_bytes) && self.obstacle(id).is_none()
    }

    pub fn are_small_pools_ripe(&self, their_bytes: u64) -> bool {
        their_bytes / SMALL_POOLS_TOGETHER >= self.threshold
    }
}
