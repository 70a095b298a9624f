//! What has happened in a run, and the stats that tell it.

use analysis::layout::Layout;
use emitter::PoolId;
use rustc_hash::FxHashMap;

use super::Run;
use super::peaks::Peaks;
use crate::alloc::cursor;
use crate::os::sys;
use crate::policy::ledger::Cost;
use crate::stats::{self, Event, Ledger, Memory, PoolStats, Seconds, State, Stats, Switch};
use crate::store::{self, Handle};

/// The stats keep no more events than this.
const MAX_EVENTS: usize = 4096;

pub struct History {
    started: f64,
    pub faults: u64,
    pub traps: u64,
    pub peaks: Peaks,
    events: Vec<Event>,
    pools: FxHashMap<PoolId, Past>,
}

#[derive(Clone, Copy, Default)]
pub struct Past {
    pub compressions: u32,
    widenings: u32,
    expansions: u32,
    pub last_layout: Option<&'static Layout>,
}

impl History {
    pub fn new() -> Self {
        Self {
            started: sys::seconds(),
            faults: 0,
            traps: 0,
            peaks: Peaks::default(),
            events: Vec::new(),
            pools: FxHashMap::default(),
        }
    }

    /// `offset` is the word that a widening has changed.
    pub fn log(&mut self, pool: Handle, kind: Switch, offset: Option<usize>) {
        let past = self.pools.entry(pool.id).or_default();
        past.last_layout = pool.generation().map(|it| &it.layout).or(past.last_layout);
        *match kind {
            Switch::Compress => &mut past.compressions,
            Switch::Widen => &mut past.widenings,
            Switch::Expand => &mut past.expansions,
        } += 1;
        if self.events.len() < MAX_EVENTS {
            let seconds = sys::seconds() - self.started;
            self.events.push(Event {
                seconds,
                pool: pool.id,
                kind,
                offset,
            });
        }
    }

    pub fn of(&self, pool: Handle) -> Past {
        let past = self.pools.get(&pool.id).copied().unwrap_or_default();
        let last_layout = pool.generation().map(|it| &it.layout).or(past.last_layout);
        Past {
            last_layout,
            ..past
        }
    }
}

/// The part that is about pools and code. The reporter adds what it knows of the process.
pub fn stats(run: &Run) -> Stats {
    let (history, regions) = (run.history, &run.jit.regions);
    let pools = store::all().map(|pool| {
        let (past, origin) = (history.of(pool), run.sites.origins.get(&pool.id));
        let reason = pool
            .generation()
            .is_none()
            .then(|| run.policy.why_wide(pool.id));
        PoolStats {
            id: pool.id,
            sites: origin
                .iter()
                .flat_map(|it| &it.sites)
                .map(ToString::to_string)
                .collect(),
            object_bytes: pool.object_bytes(),
            stride_bytes: pool.stride(),
            record_bytes: past.last_layout.map_or(pool.stride(), Layout::record_bytes),
            peak_objects: cursor::peak_objects(pool),
            state: reason.map_or(State::Compressed, |_| State::Wide),
            compressions: past.compressions,
            expansions: past.expansions,
            widenings: past.widenings,
            reason,
            explanation: reason.map(|reason| reason.explanation()),
            fields: past
                .last_layout
                .iter()
                .flat_map(|it| it.fields())
                .map(Into::into)
                .collect(),
        }
    });
    Stats {
        version: stats::VERSION,
        faults: history.faults,
        traps: history.traps,
        functions_emitted: regions.emitted - regions.system_calls_emitted,
        system_calls_emitted: regions.system_calls_emitted,
        code_bytes: regions.bytes_emitted,
        slow_accesses: store::all().map(Handle::slow_accesses).sum(),
        reason: run.policy.gave_up,
        explanation: run.policy.gave_up.map(|reason| reason.explanation()),
        ledger: ledger(run),
        pools: pools.collect(),
        events: history.events.clone(),
        memory: Memory::default(),
        advice: Vec::new(),
        native_exec: None,
        failed_exec: None,
    }
}

fn ledger(run: &Run) -> Ledger {
    let (peaks, spent) = (&run.history.peaks, |cost| run.policy.ledger.spent_on(cost));
    Ledger {
        net_saved_bytes: peaks.net_saving(),
        native_heap_bytes: peaks.native_heap,
        overhead_bytes: peaks.overhead,
        cpu_seconds: sys::cpu_seconds(),
        seconds: Seconds {
            faults: spent(Cost::Faults),
            emission: spent(Cost::Emission),
            conversion: spent(Cost::Conversion),
            slow_accesses: spent(Cost::SlowAccesses),
            generic_accesses: spent(Cost::GenericAccesses),
            emitted_code: spent(Cost::EmittedCode),
        },
        flushes: run.jit.tiers.flushes,
    }
}
