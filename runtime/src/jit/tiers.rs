//! Which tier an instruction's code is in.
//!
//! A small program is *eager*: every access gets the full tier at its first fault. One whose code
//! outgrows that starts again with none, and from then on an access earns each tier by running.

use emitter::Tier;
use rustc_hash::FxHashMap;

use super::Jit;
use super::regions::Place;
use crate::host::rewritten;
use crate::policy::code as rules;
use crate::store;

pub struct Tiers {
    forced: Option<Tier>,
    is_eager: bool,
    /// A large module has touched a pool.
    is_large: bool,
    /// The tier of the region that is being emitted.
    pub(super) chosen: Tier,
    /// The entries whose next region has more than the warm tier.
    promoted: FxHashMap<u64, Tier>,
    /// How often an instruction has faulted where it is.
    faults: FxHashMap<u64, u16>,
    pub flushes: u32,
    /// The size of all pools, as it was not long ago.
    pub pooled_bytes: u64,
}

impl Tiers {
    pub fn new(forced: Option<Tier>) -> Self {
        Self {
            forced,
            is_eager: forced.is_none_or(|tier| tier == Tier::Full),
            is_large: false,
            chosen: Tier::Full,
            promoted: FxHashMap::default(),
            faults: FxHashMap::default(),
            flushes: 0,
            pooled_bytes: 0,
        }
    }

    pub fn is_eager(&self) -> bool {
        self.is_eager
    }

    /// Keeps the code that there is, and has new accesses earn their tiers.
    pub fn economise(&mut self) {
        self.is_eager &= self.forced.is_some();
    }

    pub(super) fn unload(&mut self, range: &std::ops::Range<u64>) {
        self.promoted.retain(|address, _| !range.contains(address));
        self.faults.retain(|address, _| !range.contains(address));
    }

    pub(super) fn choose(&mut self, entry: u64, used: u64) -> Tier {
        // The full tier costs too much to be had again for nothing.
        let earned = (self.promoted.get_mut(&entry))
            .map_or(rules::first_tier(used, self.pooled_bytes), |it| {
                std::mem::replace(it, Tier::Hot)
            });
        let usual = if self.is_eager { Tier::Full } else { earned };
        self.chosen = self.forced.unwrap_or(usual).max(Tier::Warm);
        self.chosen
    }

    /// Counts a fault of the original instruction at `address`, and says whether it is still cold.
    pub fn count_fault(&mut self, address: u64) -> bool {
        let limit = match self.forced {
            None if !self.is_eager => rules::COLD_FAULTS,
            Some(Tier::Cold) => rules::FORCED_COLD_FAULTS,
            _ => return false,
        };
        let faults = self.faults.entry(address).or_default();
        *faults = faults.saturating_add(1);
        *faults < limit
    }
}

impl Jit {
    /// Counts a sample in a region, which is retired if it has earned better code. `news` is whether a
    /// generic access has shown a pool or an offset, if the sample is of one.
    pub fn count_sample(&mut self, place: Place, news: Option<bool>) {
        let (used, pooled) = (self.bytes().iter().sum(), self.tiers.pooled_bytes);
        let loaded = self.regions.get_mut(place);
        loaded.heat = (loaded.heat).saturating_add(rules::heat_of(loaded.tier, news.is_some()));
        let is_missed = news.is_some_and(|news| news || loaded.misses > 0);
        loaded.misses = loaded.misses.saturating_add(is_missed.into());
        let earned = rules::promotion(loaded.tier, loaded.heat, used, pooled).or(
            rules::is_worth_renewing(loaded.misses, loaded.code_bytes)
                .then_some(loaded.tier)
                .filter(|&it| it > Tier::Warm),
        );
        if let Some(tier) = earned.filter(|_| !loaded.retired && self.tiers.forced.is_none()) {
            let entries = self.regions.entries_of(place).iter();
            self.tiers
                .promoted
                .extend(entries.map(|&entry| (entry, tier)));
            self.retire(vec![place]);
        }
    }

    /// The instruction at `address` has faulted. In a large module it is the first of thousands.
    pub fn notice_module(&mut self, address: u64) {
        let text = self
            .text
            .modules
            .at(address)
            .map(|it| it.text.end - it.text.start);
        self.tiers.is_large |=
            text.is_some_and(rules::is_large_module) && rewritten::program().is_none();
        if self.has_outgrown_eagerness()
            && self.regions.emitted == self.regions.system_calls_emitted
        {
            self.tiers.is_eager = false;
        }
    }

    fn has_outgrown_eagerness(&self) -> bool {
        self.tiers.is_eager
            && self.tiers.forced.is_none()
            && (self.tiers.is_large
                || !rules::may_be_eager(
                    self.regions.emitted - self.regions.system_calls_emitted,
                    self.regions.bytes_emitted,
                    store::all().any(|it| it.has_blocks() && it.generation().is_some()),
                ))
    }

    pub fn is_flush_due(&self) -> bool {
        let ([code, kept], retired) = (self.regions.bytes(), self.regions.retired_bytes);
        self.has_outgrown_eagerness()
            || self.regions.can_flush()
                && rules::is_flush_due(
                    code + kept,
                    retired,
                    self.tiers.pooled_bytes,
                    self.tiers.flushes,
                )
    }

    /// This thread must be in no emitted code, and not in a call from any to the runtime.
    pub fn flush(&mut self) {
        if self.has_outgrown_eagerness() {
            self.tiers.is_eager = false;
            self.facts.forget_guesses();
        }
        self.tiers.flushes += 1;
        self.regions.flush(&self.text.patches);
        (self.callees, self.cases, self.detours) = Default::default();
    }
}
