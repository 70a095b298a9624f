//! What has happened in a run, and the stats that tell it.

use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::Layout;
use emitter::PoolId;
use rustc_hash::FxHashMap;

use super::Run;
use super::board::{self, Counts, Named, PlainField};
use super::peaks::Peaks;
use super::poster;
use crate::alloc::cursor;
use crate::os::sys;
use crate::policy::ledger::Cost;
use crate::stats::{Blocks, Event, Ledger, Seconds, Stats, Switch, UnpooledBlocks};
use crate::store::{self, Handle};

/// The stats keep no more events than this.
const MAX_EVENTS: usize = 4096;

pub struct History {
    started: f64,
    pub faults: u64,
    pub traps: u64,
    pub switches: u64,
    longest_pause: f64,
    pub peaks: Peaks,
    events: Vec<Event>,
    pools: FxHashMap<PoolId, Past>,
}

#[derive(Clone, Copy, Default)]
pub struct Past {
    pub compressions: u32,
    widenings: u32,
    pub expansions: u32,
    pub last_layout: Option<&'static Layout>,
}

impl History {
    pub fn new(started: f64) -> Self {
        Self {
            started,
            faults: 0,
            traps: 0,
            switches: 0,
            longest_pause: 0.0,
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
        self.switches += 1;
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

    pub fn count_pause(&mut self, seconds: f64) {
        if seconds > self.longest_pause {
            self.longest_pause = seconds;
            poster::post_longest_pause(seconds);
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

pub fn describe(run: &Run, pool: Handle) -> board::Pool {
    let (past, origin) = (run.history.of(pool), run.sites.origins.get(&pool.id));
    let sites = origin.iter().flat_map(|it| &it.sites);
    let fields = past.last_layout.iter().flat_map(|it| it.fields());
    board::Pool {
        id: pool.id,
        sites: sites.map(ToString::to_string).collect(),
        blocks: pool.has_blocks().then(|| Blocks {
            cell_bytes: pool.has_cells().then(|| pool.stride()),
            header_bytes: (run.sites.blocks.carvings.get(&pool.id)).map_or(0, |it| it.header_bytes),
        }),
        object_bytes: pool.object_bytes() as u16,
        stride_bytes: pool.stride() as u16,
        record_bytes: past.last_layout.map_or(pool.stride(), Layout::record_bytes) as u16,
        compressions: past.compressions,
        expansions: past.expansions,
        widenings: past.widenings,
        reason: run.why_wide(pool).map(Named),
        fields: fields.copied().map(PlainField).collect(),
        groups: pool.descriptor().groups.load(Relaxed),
    }
}

pub fn counts(run: &Run) -> Counts {
    let (regions, spent) = (&run.jit.regions, |cost| run.policy.ledger.spent_on(cost));
    Counts {
        faults: run.history.faults,
        traps: run.history.traps,
        functions_emitted: regions.emitted - regions.system_calls_emitted,
        system_calls_emitted: regions.system_calls_emitted,
        code_bytes: regions.bytes_emitted,
        slow_accesses: store::all().map(Handle::slow_accesses).sum(),
        reason: run.policy.gave_up.map(Named),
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

/// By site and reason, largest first.
fn unpooled_blocks(run: &Run) -> Vec<UnpooledBlocks> {
    let mut all = Vec::<UnpooledBlocks>::new();
    for candidate in run.sites.blocks.candidates.values() {
        let Some((site, reason)) = candidate
            .path
            .last()
            .map(ToString::to_string)
            .zip(candidate.refusal)
        else {
            continue;
        };
        match all
            .iter_mut()
            .find(|it| (&it.site, it.reason) == (&site, reason))
        {
            Some(known) => known.bytes += candidate.bytes,
            None => all.push(UnpooledBlocks {
                site,
                bytes: candidate.bytes,
                reason,
                explanation: reason.explanation(),
            }),
        }
    }
    all.sort_by(|a, b| (b.bytes, &a.site).cmp(&(a.bytes, &b.site)));
    all
}

/// The part that is about pools and code. The reporter adds what it knows of the process.
pub fn stats(run: &Run) -> Stats {
    let pools = store::all().map(|pool| describe(run, pool).into_stats(cursor::peak_objects(pool)));
    let (history, mut stats) = (
        run.history,
        counts(run).into_stats(sys::process_id(), pools.collect()),
    );
    stats.events = history.events.clone();
    stats.unpooled_blocks = unpooled_blocks(run);
    stats.ledger = Ledger {
        net_saved_bytes: history.peaks.net_saving(),
        native_heap_bytes: history.peaks.native_heap,
        overhead_bytes: history.peaks.overhead,
        cpu_seconds: sys::cpu_seconds(),
        longest_pause_seconds: history.longest_pause,
        ..stats.ledger
    };
    stats
}
