//! What an instruction has been seen, or is expected, to touch.
//!
//! Facts choose which tests are emitted. None is trusted: an address that passes no test gets the
//! original instruction, which faults if it must.

use crate::descriptors::PoolId;

#[derive(Clone, Debug, Default)]
pub struct Fact {
    pub(crate) targets: Vec<Target>,
    /// It was foreseen, and has not been seen.
    guessed: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub pool: PoolId,
    /// Where in an object the operand starts.
    pub offsets: Vec<u16>,
    /// Where in an object the operand's base register points; for `rep stos`, how many bytes it stores.
    pub extent: i32,
}

impl Fact {
    pub fn guess(pool: PoolId, offset: u16, extent: i32) -> Self {
        let mut fact = Self::default();
        fact.add(pool, offset, extent);
        fact.guessed = true;
        fact
    }

    /// Adds an access, and says whether it is news.
    pub fn add(&mut self, pool: PoolId, offset: u16, extent: i32) -> bool {
        // A wrong guess would cost every execution a test; a right one comes back by a fault.
        if std::mem::take(&mut self.guessed) {
            self.targets
                .retain(|target| target.pool == pool && target.offsets == [offset]);
        }
        match self.targets.iter_mut().find(|target| target.pool == pool) {
            Some(target) if target.offsets.contains(&offset) => return false,
            Some(target) => target.offsets.push(offset),
            None => {
                // Most instructions have one, and a large program has thousands of them.
                self.targets.reserve_exact(1);
                self.targets.push(Target {
                    pool,
                    offsets: vec![offset],
                    extent,
                });
            }
        }
        true
    }

    /// Tests the pools with the greatest `weight` first.
    pub fn order_by(&mut self, weight: impl Fn(PoolId) -> u64) {
        self.targets
            .sort_by_key(|target| std::cmp::Reverse(weight(target.pool)));
    }

    /// Each pool, with the offsets seen in it.
    pub fn accesses(&self) -> impl Iterator<Item = (PoolId, &[u16])> {
        self.targets
            .iter()
            .map(|target| (target.pool, &target.offsets[..]))
    }
}
