//! Tells the sites whose objects pile up from those that free what they allocate.
//!
//! A pool of its own would cost one of those a group of objects, and a large program has hundreds. So it
//! *rests* in the shared pool of its stride, and is on probation again once that has to grow.

use rustc_hash::FxHashMap;

use super::free::FreeList;
use super::{cursor, table};
use crate::policy::sites::{LATEST_REST, has_piled_up, probation};
use crate::store::Handle;
use emitter::PoolId;

#[derive(Default)]
pub struct Probations {
    /// By key, the objects that its shared pool had in use at the start.
    started: FxHashMap<u64, u64>,
    /// By shared pool.
    resting: FxHashMap<PoolId, Vec<u64>>,
}

/// Only for a pool that is small enough to rest in.
fn in_use(pool: Handle) -> Option<u64> {
    let count = || FreeList(pool).objects_in_use(cursor::objects_in_all(pool.id));
    (pool.wide_bytes() < LATEST_REST).then(count)
}

impl Probations {
    pub fn start(&mut self, key: u64, shared: Handle) {
        self.started
            .extend(in_use(shared).map(|objects| (key, objects)));
    }

    /// Says whether the site has earned a pool. If not, it rests.
    pub fn end(&mut self, key: u64, shared: Handle) -> bool {
        let counts = self.started.remove(&key).zip(in_use(shared));
        let is_earned = counts.is_none_or(|(then, now)| {
            has_piled_up(now.saturating_sub(then), table::size_of_key(key))
        });
        if !is_earned {
            self.resting.entry(shared.id).or_default().push(key);
        }
        is_earned
    }

    /// Another size of the site's class has earned a pool for both.
    pub fn release(&mut self, key: u64, shared: Handle) {
        self.resting
            .entry(shared.id)
            .and_modify(|keys| keys.retain(|&it| it != key));
    }

    /// `pool` is about to grow.
    pub fn wake(&mut self, pool: Handle) {
        let Some(keys) = self.resting.remove(&pool.id) else {
            return;
        };
        let objects = in_use(pool);
        for key in keys {
            self.started.extend(objects.map(|objects| (key, objects)));
            table::insert(
                key,
                (table::kind::PROBATION, pool.id),
                probation(table::size_of_key(key)),
            );
        }
    }
}
