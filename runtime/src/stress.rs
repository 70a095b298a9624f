//! `--stress`: switches pools at seeded random allocations, faults and system calls.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;
use emitter::PoolId;

use crate::engine::{self, Engine};
use crate::pool;

/// Moments until the next switch; negative for ever without `--stress`.
static COUNTDOWN: AtomicI64 = AtomicI64::new(-1);

pub struct Stress {
    random: fastrand::Rng,
    switches: i64,
}

impl Stress {
    pub fn new(seed: u64) -> Self {
        COUNTDOWN.store(1, Relaxed);
        Self {
            random: fastrand::Rng::with_seed(seed),
            switches: 0,
        }
    }
}

pub fn is_due() -> bool {
    COUNTDOWN.load(Relaxed) >= 0 && COUNTDOWN.fetch_sub(1, Relaxed) == 0
}

/// `pool` is one that the program is using, if that is known.
pub fn moment(pool: Option<PoolId>) {
    if is_due() {
        engine::locked(|engine| engine.stress(pool));
    }
}

impl Engine {
    pub fn stress(&mut self, busy: Option<PoolId>) {
        let Some(stress) = &mut self.stress else {
            return;
        };
        // The gaps grow, because a switch takes time in proportion to the pool.
        stress.switches += 1;
        COUNTDOWN.store(stress.random.i64(0..8 + stress.switches.pow(2)), Relaxed);
        let any = stress.random.choice(0..self.pools.len() as PoolId);
        let Some(pool) = busy.filter(|_| stress.random.bool()).or(any) else {
            return;
        };
        let (widen, word) = (
            stress.random.bool(),
            stress.random.usize(..pool::get(pool).stride() / 8),
        );
        let value = stress.random.u64(..) >> stress.random.u32(..64);
        match pool::get(pool).generation() {
            None => self.compress(pool),
            Some(_) if widen => self.admit(pool, 8 * word, 8, value),
            Some(_) => self.expand(pool, Reason::Stress),
        }
    }
}
