//! Changing a pool: growing, compressing, widening and expanding it.

use std::sync::atomic::Ordering::Relaxed;

use analysis::layout::{Demand, Field, Layout};
use analysis::reason::Reason;

use super::blocks::trials;
use super::holds::Until;
use super::{Engine, chunks, stress};
use crate::alloc::free::FreeList;
use crate::alloc::{Supply, cursor, sweep};
use crate::host::rewritten;
use crate::os::phase::{POOLING, WATCHING};
use crate::os::room;
use crate::plan::layouts;
use crate::policy::ledger::Cost;
use crate::policy::memory::{
    CONVERTED_AT_GROWTH, CONVERTED_AT_ONCE, SWEPT_AT_ONCE, WATCHED_FROM, converted_at_first,
};
use crate::stats::Switch;
use crate::store::access::Stopped;
use crate::store::{Change, Handle, Misfit, Sample};

impl Engine {
    /// `pool` has no free object. It grows, unless its sites are better served elsewhere.
    pub fn supply(&mut self, pool: Handle) -> Supply {
        if !pool.has_new_group() && POOLING.load(Relaxed) {
            // First, so that what can go back to the kernel does not count as trapped.
            if sweep::is_due() {
                sweep::sort_all();
                self.sweep(SWEPT_AT_ONCE);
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
        trials::visit(self);
        self.grow_to(pool, 0)
    }

    /// Says whether `pool` has grown, to a limit of at least `wanted`.
    pub(super) fn grow_to(&mut self, pool: Handle, wanted: u64) -> bool {
        self.review(pool);
        chunks::work_off(self, CONVERTED_AT_GROWTH);
        // The next objects are about to be written.
        chunks::bring(self, pool, pool.chunks().saturating_sub(1));
        // Only while it watches can the runtime make way for the program's own `mmap`.
        if pool.wide_bytes() >= WATCHED_FROM && !WATCHING.load(Relaxed) && room::has_limit() {
            self.watch();
        }
        self.restore_ballast();
        let Some(limit) = POOLING
            .load(Relaxed)
            .then(|| self.store.next_limit(pool, wanted))
            .flatten()
        else {
            return false;
        };
        if let Some(generation) = pool.generation().filter(|it| limit > it.capacity) {
            self.change_layout(pool, generation.layout.fields(), None);
            return self.grow_to(pool, wanted);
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

    fn sample_of(pool: Handle) -> Sample {
        Sample::of(pool, CONVERTED_AT_ONCE, |number| {
            cursor::live(pool, number, true)
        })
    }

    fn pack(&mut self, pool: Handle, layout: Layout) -> bool {
        let reserved = self.plan.reserved_generation(pool.id, &layout);
        let is_packed = self.store.pack(pool, layout, reserved);
        if is_packed {
            self.jit.retire_pool(pool.id, false);
            chunks::bring_untouched(self, pool);
        }
        is_packed
    }

    fn planned_fields(&mut self, sample: &Sample) -> Option<Vec<Field>> {
        let planned = self
            .plan
            .fields(sample.pool.id, &mut self.store, &mut self.policy)?;
        // Conversion widens it where the objects do not fit.
        if rewritten::program().is_none() && self.history.of(sample.pool).compressions == 0 {
            return Some(planned);
        }
        layouts::suitable(planned, sample, &mut self.store, &self.jit.ahead)
    }

    /// Compresses a wide pool with the layout that its objects call for, if nothing forbids it.
    pub(super) fn compress(&mut self, pool: Handle) {
        self.timed(Cost::Conversion, &[], |it| it.try_to_compress(pool));
    }

    fn try_to_compress(&mut self, pool: Handle) {
        if pool.is_on_trial() {
            return;
        }
        let id = pool.id;
        let varies = self
            .sites
            .origins
            .get(&id)
            .is_some_and(|it| it.variable_size);
        // SAFETY: the pool is wide.
        let is_text = || pool.is_wide() && unsafe { pool.is_text() };
        // Text is told apart before the process pays for being watched.
        if self.policy.obstacle(id).is_none() && varies && is_text() {
            self.policy.set_wide(id, Some(Reason::VariableSize));
        }
        if self.policy.obstacle(id).is_some() || !self.watch() || self.policy.obstacle(id).is_some()
        {
            return;
        }
        if !self.hold_ballast(Some(id), 0) {
            return self.retreat(Reason::OutOfSpace);
        }
        let fields = match self.store.lingering_layout(pool) {
            Some(layout) => layout.fields().to_vec(),
            None => {
                let sample = Self::sample_of(pool);
                (self.planned_fields(&sample)).unwrap_or_else(|| self.store.fields_for(&sample))
            }
        };
        let refusal = match self.store.layout(pool, &fields) {
            layout if layout.is_worthwhile() => {
                (!self.pack(pool, layout)).then_some(Reason::OutOfSpace)
            }
            _ => Some(Reason::LittleSaved),
        };
        self.policy.set_wide(id, refusal);
        if refusal.is_none() {
            // A program with blocks calls the runtime too seldom for the usual pace.
            if pool.has_blocks() && self.history.of(pool).compressions == 0 {
                stress::hasten(self);
            }
            self.history.log(pool, Switch::Compress, None);
            self.plan.patch(pool, &mut self.jit);
            self.chunks.begin_compression(pool);
            let usual = converted_at_first(self.clock.wall_seconds() - self.ticked_at);
            let bytes = self
                .stress
                .as_mut()
                .map_or(usual, |it| it.converted_at_once());
            chunks::work_off(self, bytes.min(2 * pool.wide_bytes() + 1));
            self.observe(true);
        }
    }

    /// Compresses a wide pool, whatever its size, if it can have a planned layout.
    pub(super) fn compress_as_planned(&mut self, pool: Handle) {
        if self.policy.obstacle(pool.id).is_none()
            && pool.is_wide()
            && self.planned_fields(&Self::sample_of(pool)).is_some()
        {
            self.compress(pool);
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
        if !self.timed(Cost::Conversion, &[pool.id], |it| it.pack(pool, layout)) {
            self.expand(pool, Reason::OutOfSpace);
        }
    }

    /// The program's access to `address` has been `stopped` by the layout. Changes that, unless the object's
    /// chunk is wide for now. Says whether it is.
    pub fn make_way(&mut self, pool: Handle, address: u64, stopped: Stopped) -> bool {
        if chunks::is_held(self, pool, address) {
            return true;
        }
        match stopped {
            Stopped::Fault | Stopped::Exception => {}
            Stopped::Demand {
                offset,
                len,
                demand,
            } => self.meet(pool, offset, len, demand),
            Stopped::Misfit(Misfit { offset, len, value }) => {
                let object = pool.locate(address).map_or(0, |it| it.0);
                if let Some(touches) = self.policy.sets_aside(pool.id, object, pool.wide_bytes()) {
                    chunks::hold(self, pool, address, Until::Touched(touches));
                    return true;
                }
                self.admit(pool, offset, len, value);
            }
        }
        false
    }

    /// Makes room for `value` in the `len` bytes at `offset`, which lie in one word.
    pub(super) fn admit(&mut self, pool: Handle, offset: usize, len: usize, value: u64) {
        if let Some(generation) = pool.generation() {
            let change = self
                .store
                .admit(pool, &generation.layout, offset, len, value);
            self.apply(pool, &generation.layout, change);
        }
    }

    /// An exception has taken so many `seconds`. Hops that are too slow are widened.
    pub(super) fn count_exception(&mut self, pool: Handle, seconds: f64) {
        if let Some(layout) = pool.generation().map(|it| &it.layout)
            && let Some(hop) = layout.fields().iter().find(|it| it.is_hop())
            && !(self.policy).bears_exception(pool.id, seconds, self.clock.wall_seconds())
            && !self.is_memory_scarce()
        {
            self.apply(pool, layout, Change::widen(hop.start()));
        }
    }

    /// Changes the layout so that an instruction can have what it needs of `len` bytes at `offset`.
    fn meet(&mut self, pool: Handle, offset: usize, len: usize, demand: Demand) {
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

    /// Has the chunks of `pool` made wide as they are touched. It may be compressed again unless `reason` is lasting.
    pub fn expand(&mut self, pool: Handle, reason: Reason) {
        self.expand_for(pool, Some(reason));
    }

    pub(super) fn expand_for(&mut self, pool: Handle, reason: Option<Reason>) {
        if pool.generation().is_some() {
            self.observe(false);
            self.policy.set_wide(pool.id, reason);
            self.history.log(pool, Switch::Expand, None);
            self.timed(Cost::Conversion, &[], |it| {
                it.store.unpack(pool);
                it.jit.retire_pool(pool.id, true);
            });
        }
    }

    /// Makes all of `pool` wide at once and for good, so that the kernel can have any address in it.
    pub fn pin(&mut self, pool: Handle, reason: Reason) {
        if pool.is_on_trial() {
            trials::end(self, pool);
            self.policy.set_wide(pool.id, Some(reason));
        }
        self.expand(pool, reason);
        if !pool.is_wide() {
            self.timed(Cost::Conversion, &[], |it| {
                chunks::finish_expansion(it, pool)
            });
            self.observe(true);
        }
        pool.pin();
    }
}
