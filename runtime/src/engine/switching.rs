//! Compressing, widening and expanding a pool.

use analysis::layout::{Demand, Field, Layout};
use analysis::reason::Reason;

use super::Engine;
use crate::alloc::cursor;
use crate::plan::layouts;
use crate::policy::Load;

use crate::stats::Switch;
use crate::store::{self, Change, Frozen, Handle};

impl Engine {
    /// `pool` is about to grow.
    pub(super) fn review(&mut self, pool: Handle) {
        if pool.generation().is_none() && self.policy.is_ripe(pool.id, pool.wide_bytes()) {
            self.compress(pool);
        }
    }

    fn freeze(&mut self, pool: Handle) -> Frozen {
        self.store.freeze(pool, |number| cursor::live(pool, number))
    }

    fn pack(&mut self, frozen: Frozen, layout: Layout) -> Result<(), Frozen> {
        let id = frozen.pool.id;
        let reserved = self.plan.reserved_generation(id, &layout);
        self.store
            .pack(frozen, layout, reserved)
            .inspect(|()| self.jit.retire_pool(id))
    }

    fn planned_fields(&mut self, frozen: &Frozen) -> Option<Vec<Field>> {
        let planned = self
            .plan
            .fields(frozen.pool.id, &mut self.store, &mut self.policy)?;
        layouts::suitable(planned, frozen, &mut self.store, &self.jit.ahead)
    }

    /// Compresses a wide pool with the layout that its objects call for, if nothing forbids it.
    pub(super) fn compress(&mut self, pool: Handle) {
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
        let frozen = self.freeze(pool);
        if self.pack(frozen, layout).is_err() {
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

    pub fn govern(&mut self, pool: Handle) {
        let load = Load {
            all_slow_accesses: store::all().map(Handle::slow_accesses).sum(),
            slow_accesses: pool.slow_accesses(),
            saved_bytes: pool.wide_bytes() - pool.bytes_in_use(),
        };
        if let Err(reason) = self.policy.govern(pool.id, load, self.clock.seconds()) {
            self.expand(pool, reason);
        }
    }

    /// Makes `pool` wide. It may be compressed again unless `reason` is lasting.
    pub fn expand(&mut self, pool: Handle, reason: Reason) {
        if pool.generation().is_some() {
            self.policy.set_wide(pool.id, Some(reason));
            self.history.log(pool, Switch::Expand, None);
            let frozen = self.freeze(pool);
            self.store.unpack(frozen);
            self.jit.retire_pool(pool.id);
        }
    }

    /// Keeps `pool` wide for good, because the kernel is about to get an address in it.
    pub fn pin(&mut self, pool: Handle) {
        self.expand(pool, Reason::SystemCall);
        self.policy.set_wide(pool.id, Some(Reason::SystemCall));
        pool.pin();
    }
}
