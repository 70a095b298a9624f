//! Giving a pool more objects.

use std::sync::atomic::Ordering::Relaxed;

use analysis::reason::Reason;

use super::Engine;
use crate::alloc::free::FreeList;
use crate::alloc::sweep;
use crate::os::phase::{POOLING, WATCHING};
use crate::os::room;
use crate::policy::memory::WATCHED_FROM;
use crate::store::Handle;

impl Engine {
    /// Says whether `pool` has a group to hand out now. It has none if it is full, or memory has run out.
    pub fn grow(&mut self, pool: Handle) -> bool {
        if pool.has_new_group() || !POOLING.load(Relaxed) {
            return pool.has_new_group();
        }
        if sweep::is_due() {
            self.sweep(false);
        }
        self.classifier().review_links(pool.id);
        self.review(pool);
        // Only while it watches can the runtime make way for the program's own `mmap`.
        if pool.wide_bytes() >= WATCHED_FROM && !WATCHING.load(Relaxed) && room::has_limit() {
            self.watch();
        }
        self.restore_ballast();
        let Some(limit) = POOLING
            .load(Relaxed)
            .then(|| self.store.next_limit(pool))
            .flatten()
        else {
            return false;
        };
        if let Some(generation) = pool.generation().filter(|it| limit > it.capacity) {
            self.change_layout(pool, generation.layout.fields(), None);
            return self.grow(pool);
        }
        let added = (limit - pool.limit()) * pool.stride() as u64;
        let is_grown = (pool.generation().is_none() || self.hold_ballast(None, added))
            && FreeList(pool).extend_to(limit).is_ok()
            && self.store.commit(pool, limit).is_ok();
        if !is_grown {
            self.retreat(Reason::OutOfSpace);
        }
        is_grown
    }
}
