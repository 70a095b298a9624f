//! Changing a pool: growing, compressing, widening and expanding it.

use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::{Demand, Field, Layout};
use analysis::reason::Reason;

use super::Engine;
use crate::alloc::free::FreeList;
use crate::alloc::{Supply, cursor, sweep};
use crate::os::phase::{POOLING, WATCHING};
use crate::os::room;
use crate::plan::layouts;
use crate::policy::ledger::Cost;
use crate::policy::memory::WATCHED_FROM;
use crate::stats::Switch;
use crate::store::{Change, Frozen, Handle};

impl Engine {
    /// `pool` has no free object. It grows, unless its sites are better served elsewhere.
    pub fn supply(&mut self, pool: Handle) -> Supply {
        if !pool.has_new_group() && POOLING.load(Relaxed) {
            // First, so that what can go back to the kernel does not count as trapped.
            if sweep::is_due() {
                self.sweep(false);
            }
            if self.classifier().divert(pool) {
                return Supply::Moved;
            }
        }
        if self.grow(pool) {
            Supply::Grown
        } else {
            Supply::Refused
        }
    }

    /// Says whether `pool` has a group to hand out now. It has none if it is full, or memory has run out.
    pub fn grow(&mut self, pool: Handle) -> bool {
        if pool.has_new_group() || !POOLING.load(Relaxed) {
            return pool.has_new_group();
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

    fn freeze(&mut self, pool: Handle) -> Frozen {
        self.store.freeze(pool, |number| cursor::live(pool, number))
    }

    fn pack(&mut self, frozen: Frozen, layout: Layout) -> Result<(), Frozen> {
        let id = frozen.pool.id;
        let reserved = self.plan.reserved_generation(id, &layout);
        self.store
            .pack(frozen, layout, reserved)
            .inspect(|()| self.jit.retire_pool(id, false))
    }

    fn planned_fields(&mut self, frozen: &Frozen) -> Option<Vec<Field>> {
        let planned = self
            .plan
            .fields(frozen.pool.id, &mut self.store, &mut self.policy)?;
        layouts::suitable(planned, frozen, &mut self.store, &self.jit.ahead)
    }

    /// Compresses a wide pool with the layout that its objects call for, if nothing forbids it.
    pub(super) fn compress(&mut self, pool: Handle) {
        self.timed(Cost::Conversion, &[], |it| it.try_to_compress(pool));
    }

    fn try_to_compress(&mut self, pool: Handle) {
        let id = pool.id;
        let varies = self
            .sites
            .origins
            .get(&id)
            .is_some_and(|it| it.variable_size);
        // Text is told apart before the process pays for being watched.
        // SAFETY: the pool is wide.
        if self.policy.obstacle(id).is_none() && varies && unsafe { pool.is_text() } {
            self.policy.set_wide(id, Some(Reason::VariableSize));
        }
        if self.policy.obstacle(id).is_some() || !self.watch() || self.policy.obstacle(id).is_some()
        {
            return;
        }
        if !self.hold_ballast(Some(id), 0) {
            return self.retreat(Reason::OutOfSpace);
        }
        let frozen = self.freeze(pool);
        let fields = self
            .planned_fields(&frozen)
            .unwrap_or_else(|| self.store.fields_for(&frozen));
        let packed = match self.store.layout(pool, &fields) {
            layout if layout.is_worthwhile() => self
                .pack(frozen, layout)
                .map_err(|it| (it, Reason::OutOfSpace)),
            _ => Err((frozen, Reason::LittleSaved)),
        };
        self.policy
            .set_wide(id, packed.as_ref().err().map(|(_, reason)| *reason));
        match packed {
            Ok(()) => {
                self.history.log(pool, Switch::Compress, None);
                self.observe(true);
                self.plan.patch(pool, &mut self.jit);
            }
            Err((frozen, _)) => self.store.thaw(frozen),
        }
    }

    /// Compresses a wide pool, whatever its size, if it can have a planned layout.
    pub(super) fn compress_as_planned(&mut self, pool: Handle) {
        if self.policy.obstacle(pool.id).is_none() {
            let frozen = self.freeze(pool);
            let fields = self.planned_fields(&frozen);
            self.store.thaw(frozen);
            fields.inspect(|_| self.compress(pool));
        }
    }

    /// Gives a compressed pool a new generation with these `fields`, or expands it. `widened` is
    /// the word that had to change.
    pub(super) fn change_layout(&mut self, pool: Handle, fields: &[Field], widened: Option<usize>) {
        let layout = self.store.layout(pool, fields);
        if !layout.is_worthwhile() {
            return self.expand(pool, Reason::LittleSaved);
        }
        if widened.is_some() {
            self.history.log(pool, Switch::Widen, widened);
        }
        let pack = |it: &mut Self| {
            let frozen = it.freeze(pool);
            it.pack(frozen, layout)
        };
        if self.timed(Cost::Conversion, &[pool.id], pack).is_err() {
            self.expand(pool, Reason::OutOfSpace);
        }
    }

    /// Makes room for `value` in the `len` bytes at `offset`, which lie in one word.
    pub fn admit(&mut self, pool: Handle, offset: usize, len: usize, value: u64) {
        if let Some(generation) = pool.generation() {
            let change = self
                .store
                .admit(pool, &generation.layout, offset, len, value);
            self.apply(pool, &generation.layout, change);
        }
    }

    /// Changes the layout so that an instruction can have what it needs of `len` bytes at `offset`.
    pub fn meet(&mut self, pool: Handle, offset: usize, len: usize, demand: Demand) {
        if let Some(generation) = pool.generation() {
            let change = self
                .store
                .meet(pool, &generation.layout, offset, len, demand);
            self.apply(pool, &generation.layout, change);
        }
    }

    fn apply(&mut self, pool: Handle, layout: &Layout, change: Change) {
        match change {
            Change::Nothing => {}
            Change::Expand => self.expand(pool, Reason::Instruction),
            Change::Pair(fields, offset) => self.change_layout(pool, &fields, Some(offset)),
            Change::Widen(widening) => {
                let offset = widening.offset;
                if let Err(reason) = self
                    .policy
                    .count_widening(pool.id, offset, pool.wide_bytes())
                {
                    return self.expand(pool, reason);
                }
                let fields = self.store.widened_fields(pool, layout, widening);
                self.change_layout(pool, &fields, Some(offset));
            }
        }
    }

    /// Makes `pool` wide. It may be compressed again unless `reason` is lasting.
    pub fn expand(&mut self, pool: Handle, reason: Reason) {
        self.expand_for(pool, Some(reason));
    }

    pub(super) fn expand_for(&mut self, pool: Handle, reason: Option<Reason>) {
        if pool.generation().is_some() {
            self.observe(false);
            self.policy.set_wide(pool.id, reason);
            self.history.log(pool, Switch::Expand, None);
            self.timed(Cost::Conversion, &[], |it| {
                let frozen = it.freeze(pool);
                it.store.unpack(frozen);
                it.jit.retire_pool(pool.id, true);
            });
            self.observe(true);
        }
    }

    /// Keeps `pool` wide for good, because the kernel is about to get an address in it.
    pub fn pin(&mut self, pool: Handle) {
        self.expand(pool, Reason::SystemCall);
        self.policy.set_wide(pool.id, Some(Reason::SystemCall));
        pool.pin();
    }
}
