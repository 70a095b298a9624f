//! `--stress`: picks switches at seeded random allocations, faults and system calls.

use emitter::PoolId;

pub struct Stress {
    random: fastrand::Rng,
    switches: i64,
}

/// What to do to a pool, unless it is wide: then it is compressed.
pub struct Blow {
    pub pool: PoolId,
    /// An offset and a value to make room for. Without them the pool is expanded.
    pub store: Option<(usize, u64)>,
}

impl Stress {
    pub fn new(seed: u64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            switches: 0,
        }
    }

    /// The moments until the next blow. Gaps grow, since a switch takes time in proportion to its pool.
    pub fn next_gap(&mut self) -> i64 {
        self.switches += 1;
        self.random.i64(0..8 + self.switches.pow(2))
    }

    /// `busy` is a pool that the program is using, if one is known.
    pub fn blow(
        &mut self,
        pools: usize,
        busy: Option<PoolId>,
        stride: impl Fn(PoolId) -> usize,
    ) -> Option<Blow> {
        let any = self.random.choice(0..pools as PoolId);
        let pool = busy.filter(|_| self.random.bool()).or(any)?;
        let (widens, word) = (self.random.bool(), self.random.usize(..stride(pool) / 8));
        let value = self.random.u64(..) >> self.random.u32(..64);
        Some(Blow {
            pool,
            store: widens.then_some((8 * word, value)),
        })
    }
}
