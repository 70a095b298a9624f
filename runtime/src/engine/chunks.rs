//! Brings chunks to their pool's current view: when they are touched, and after a compression a few at a
//! time. After a widening or an expansion the rest stay as they are, since that takes less memory.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use analysis::reason::Reason;
use emitter::PoolId;

use super::Engine;
use super::blocks::trials;
use super::holds::{Holds, Until};
use crate::alloc::cursor;
use crate::host::thread;
use crate::os::pages::Pages;
use crate::os::{room, sys};
use crate::policy::ledger::Cost;
use crate::policy::memory::{
    CONVERTED_AT_ONCE, CONVERTED_AT_TICK, chunks_at_fault, chunks_together,
};
use crate::store::{self, CHUNK_OBJECTS, Handle, Home, Misfit, Stuck, touched};

#[derive(Default)]
pub struct Chunks {
    pub(super) holds: Holds,
    /// Compressed pools that may have wide chunks left, and the first of those.
    backlog: VecDeque<(PoolId, u64)>,
    /// Some pages may be another process's too.
    pub has_forked: bool,
}

impl Chunks {
    pub(super) fn begin_compression(&mut self, pool: Handle) {
        self.backlog.retain(|it| it.0 != pool.id);
        self.backlog.push_front((pool.id, 0));
    }

    pub(super) fn have_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }
}

/// What has come of asking for a chunk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    /// It was in the current view already, or there is no such chunk.
    Unchanged,
    Brought,
    /// It is wide, though its pool is compressed.
    Held,
}

/// Brings the chunk that the wide `address` is in.
pub fn bring_at(engine: &mut Engine, pool: Handle, address: u64) -> Presence {
    if pool.is_on_trial() {
        return match trials::open(engine, pool, address) {
            true => Presence::Brought,
            false => Presence::Unchanged,
        };
    }
    (Home(pool, None).chunk_at(address)).map_or(Presence::Unchanged, |it| bring(engine, pool, it))
}

pub fn is_wide(engine: &Engine, pool: Handle, chunk: u64) -> bool {
    engine.store.home(pool, chunk).1.is_none()
}

pub fn is_held(engine: &mut Engine, pool: Handle, address: u64) -> bool {
    let chunk = Home(pool, None)
        .chunk_at(address)
        .filter(|_| pool.generation().is_some());
    chunk.is_some_and(|chunk| engine.chunks.holds.contain(pool, chunk))
}

/// Gives the chunks that have no memory the current view, which costs nothing, so that they are filled there.
pub(super) fn bring_untouched(engine: &mut Engine, pool: Handle) {
    let runs = pool
        .has_blocks()
        .then(|| touched::untouched_chunks(&engine.store, pool));
    for mut rest in runs.into_iter().flatten() {
        while !rest.is_empty() && rest.start < pool.chunks() && pool.generation().is_some() {
            if engine.chunks.holds.contain(pool, rest.start) {
                rest.start += 1;
                continue;
            }
            let run = run_around(engine, pool, rest.start, rest.clone());
            rest.start = run.end;
            // One that another thread has just filled is dealt with when it is touched next.
            if !engine.store.home(pool, run.start).is(pool.home()) {
                _ = attempt(engine, run, pool.home());
            }
        }
    }
}

pub fn bring(engine: &mut Engine, pool: Handle, chunk: u64) -> Presence {
    let mut presence = Presence::Unchanged;
    // A conversion that gets stuck changes the view that it is to, or even takes chunks from the pool.
    while chunk < pool.chunks() && !engine.store.home(pool, chunk).is(pool.home()) {
        if pool.generation().is_some() && engine.chunks.holds.contain(pool, chunk) {
            return Presence::Held;
        }
        let chunk_bytes = engine
            .store
            .home(pool, chunk)
            .chunk_bytes()
            .max(pool.home().chunk_bytes());
        let together = chunks_together(store::all().map(Handle::chunks).sum())
            .max(chunks_at_fault(pool.chunks(), chunk_bytes));
        let first = chunk - chunk % together;
        let run = run_around(engine, pool, chunk, first..first + together);
        let payers = pool.generation().map(|_| pool.id);
        engine.timed(Cost::Conversion, payers.as_slice(), |it| {
            convert(it, run, pool.home())
        });
        presence = Presence::Brought;
        if engine.config.wants_report() && engine.history.peaks.is_due() {
            engine.observe(true);
        }
    }
    presence
}

/// `chunk`, and those of its neighbours `within` that can go with it.
fn run_around(engine: &mut Engine, pool: Handle, chunk: u64, within: Range<u64>) -> Range<u64> {
    let home = engine.store.home(pool, chunk);
    let mut goes = |&other: &u64| {
        engine.store.home(pool, other).is(home) && !engine.chunks.holds.contain(pool, other)
    };
    let before = (within.start..chunk).rev().take_while(&mut goes).count() as u64;
    let after = (chunk + 1..within.end.min(pool.chunks()))
        .take_while(goes)
        .count() as u64;
    chunk - before..chunk + 1 + after
}

fn attempt(engine: &mut Engine, run: Range<u64>, to: Home) -> Result<(), Stuck> {
    let (pool, is_wide) = (to.0, engine.store.home(to.0, run.start).1.is_none());
    let live = |number| cursor::live(pool, number, is_wide);
    room::lend();
    let left = match engine.store.convert(run.clone(), to, live) {
        Err(Stuck::NoRoom) => {
            room::release();
            engine.store.convert(run, to, live)
        }
        result => result,
    }?;
    // One that is only about to sleep there gets EFAULT.
    let futexes = thread::all().map(|it| it.call.futex.load(SeqCst));
    futexes
        .filter(|it| left.contains(it))
        .for_each(sys::wake_all);
    Ok(())
}

/// Converts the run, or deals with what is in the way.
fn convert(engine: &mut Engine, run: Range<u64>, to: Home) {
    match attempt(engine, run, to) {
        Ok(()) => {}
        Err(Stuck::Misfit(Misfit { offset, len, value })) => engine.admit(to.0, offset, len, value),
        Err(Stuck::NoRoom) => engine.retreat(Reason::OutOfSpace),
    }
}

/// Makes the chunk that `address` is in wide, and keeps it so.
pub fn hold(engine: &mut Engine, pool: Handle, address: u64, until: Until) {
    let wide = Home(pool, None);
    let Some(chunk) = wide.chunk_at(address) else {
        return;
    };
    engine.chunks.holds.add(pool, chunk, until);
    if !engine.store.home(pool, chunk).is(wide) {
        engine.timed(Cost::Conversion, &[pool.id], |it| {
            convert(it, chunk..chunk + 1, wide)
        });
    }
}

/// The same for the chunks of a block's `len` bytes from `address`, as far as its end.
pub fn hold_in_block(engine: &mut Engine, pool: Handle, address: u64, len: u64, until: Until) {
    if pool.is_on_trial() {
        trials::judge(engine, pool, Some(Reason::Buffer));
    }
    let carving = engine.sites.blocks.carvings.get(&pool.id);
    let end = carving
        .and_then(|it| it.block_around(address))
        .map_or(address + 1, |it| it.end);
    let last = end.min(address.saturating_add(len.max(1))) - 1;
    let step = CHUNK_OBJECTS as usize * pool.stride();
    for address in (address..last)
        .step_by(step)
        .chain([last])
        .filter(|_| !pool.is_pinned())
    {
        hold(engine, pool, address, until);
    }
}

/// Converts all that an expansion has left in records, for a process that may soon be unable to.
pub(super) fn finish_expansion(engine: &mut Engine, pool: Handle) {
    let mut chunk = 0;
    while !pool.is_wide() {
        let run = run_around(engine, pool, chunk, chunk..pool.chunks());
        chunk = run.end;
        if engine.store.home(pool, run.start).1.is_some()
            && attempt(engine, run, pool.home()).is_err()
        {
            sys::die("out of memory while switching a pool");
        }
    }
}

/// Converts about this many wide `bytes` of the pools that have been compressed.
pub(super) fn work_off(engine: &mut Engine, bytes: u64) {
    /// What looking at a chunk counts for.
    const LOOK_BYTES: u64 = 4 << 10;
    let mut done = 0;
    while done < bytes
        && let Some((id, chunk)) = engine.chunks.backlog.pop_front()
    {
        let pool = store::get(id);
        if pool.generation().is_none() || chunk >= pool.chunks() {
            continue;
        }
        let mut next = chunk + 1;
        if engine.store.home(pool, chunk).1.is_none()
            && !engine.chunks.holds.contain(pool, chunk)
            && !is_shared(engine, pool, chunk)
        {
            let chunk_bytes = Home(pool, None).chunk_bytes();
            let together = chunks_together(store::all().map(Handle::chunks).sum());
            // A misfit has a whole run converted again, which a census of every object makes unlikely.
            let run_bytes = if pool.wide_bytes() <= CONVERTED_AT_ONCE {
                bytes - done
            } else {
                CONVERTED_AT_TICK
            };
            let count = run_bytes.div_ceil(chunk_bytes).max(together);
            let run = run_around(engine, pool, chunk, chunk..chunk + count);
            done += ((run.end - run.start) * chunk_bytes).min(pool.wide_bytes());
            // If it gets stuck, it is looked at again.
            next = chunk;
            engine.timed(Cost::Conversion, &[], |it| convert(it, run, pool.home()));
        }
        done += LOOK_BYTES;
        engine.chunks.backlog.push_front((id, next));
    }
}

/// Records of its own would add to the pages that a process shares with its forks.
fn is_shared(engine: &Engine, pool: Handle, chunk: u64) -> bool {
    let first = pool.address(1 + chunk * CHUNK_OBJECTS).0;
    engine.chunks.has_forked && Pages::open().is_some_and(|pages| pages.is_shared(first))
}

/// Compresses a chunk again whose holds have ended, if one is found.
pub(super) fn review_holds(engine: &mut Engine) {
    let nth = engine.random.usize(..);
    if let Some((id, chunk)) = engine.chunks.holds.take_ended(nth)
        && store::get(id).generation().is_some()
    {
        bring(engine, store::get(id), chunk);
    }
}
