//! `--stress`: picks switches at seeded random allocations, faults and system calls.

use emitter::PoolId;

use super::memory::CONVERTED_AT_ONCE;

const HASTY_BLOWS: i64 = 16;

pub struct Stress {
    random: fastrand::Rng,
    switches: i64,
}

/// What to do to a pool, unless it is wide: then it is compressed.
pub enum Blow {
    /// Makes room for this value at this offset.
    Store(usize, u64),
    /// Keeps wide the chunk of the object whose index is this, modulo their count.
    Hold {
        object: u64,
        touches: u64,
    },
    Expand,
}

impl Stress {
    pub fn new(seed: u64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            switches: 0,
        }
    }

    /// The moments until the next blow. Gaps grow, since the work after a switch is in proportion to its pool.
    pub fn next_gap(&mut self) -> i64 {
        self.switches += 1;
        let longest = if self.switches < 0 {
            2
        } else {
            8 + self.switches.pow(2)
        };
        self.random.i64(0..longest)
    }

    /// For when there is something new to strike, and perhaps few moments to come.
    pub fn hasten(&mut self) {
        self.switches = -HASTY_BLOWS;
    }

    /// `busy` is a pool that the program is using, if one is known.
    pub fn blow(
        &mut self,
        pools: usize,
        busy: Option<PoolId>,
        stride: impl Fn(PoolId) -> usize,
    ) -> Option<(PoolId, Blow)> {
        let any = self.random.choice(0..pools as PoolId);
        let pool = busy.filter(|_| self.random.bool()).or(any)?;
        let word = self.random.usize(..stride(pool) / 8);
        let value = self.random.u64(..) >> self.random.u32(..64);
        let (object, touches) = (self.random.u64(..), self.random.u64(1..200));
        let blow = match self.random.u8(..5) {
            0 | 1 => Blow::Store(8 * word, value),
            2 => Blow::Hold { object, touches },
            _ => Blow::Expand,
        };
        Some((pool, blow))
    }

    /// The wide bytes that a compression converts before the program goes on. Half leave it all for later.
    pub fn converted_at_once(&mut self) -> u64 {
        u64::from(self.random.bool()) * self.random.u64(..CONVERTED_AT_ONCE)
    }
}
