//! Moves a pool's objects from one view to another.
//!
//! Every switch freezes the old view, fills the new one group by group while dropping the old,
//! and lets the new one be written only when nothing of the old can be read. Threads that touch
//! the pool meanwhile fault and wait for the lock; none is stopped.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use analysis::layout::{Field, Layout};
use emitter::descriptors::{GROUP, MAX_GENERATIONS};

use super::convert::{Converter, Place, wide_fields};
use super::growth::SLACK;
use super::view::View;
use super::{EPOCH, Generation, Handle, Store, routes, table};
use crate::os::phase::THREADED;
use crate::os::ranges::STAGING;
use crate::os::room;
use crate::os::sys::{self, Errno, HUGE_PAGE};

/// What a new view grows by at a time, where there is no room for both views at once.
const TIGHT_STEP: u64 = 256 << 10;

impl Generation {
    fn place(&self) -> Place {
        Place {
            base: self.pool_base,
            step: self.layout.record_bytes() as u64,
        }
    }
}

impl Handle {
    fn place(self) -> Place {
        self.generation().map_or(
            Place {
                base: self.base(),
                step: self.stride() as u64,
            },
            Generation::place,
        )
    }

    fn fields(self) -> Vec<Field> {
        self.generation().map_or_else(
            || wide_fields(self.stride()),
            |generation| generation.layout.fields().to_vec(),
        )
    }

    fn publish(self, generation: Option<&Generation>) {
        let routes = generation.map_or(0, |it| routes::build(self, it, THREADED.load(Relaxed)));
        table().routes[usize::from(self.id)].store(routes, SeqCst);
        let generation = generation.map_or(std::ptr::null(), std::ptr::from_ref);
        self.pool.generation.store(generation.cast_mut(), SeqCst);
        EPOCH.fetch_add(1, SeqCst);
    }

    fn set_hidden(self, hidden: bool) {
        table().hidden[usize::from(self.id)].store(hidden.into(), SeqCst);
    }
}

/// A pool that nothing can write to, and which of its objects hold values, by group.
pub struct Frozen {
    pub pool: Handle,
    pub live: Vec<u64>,
}

impl Frozen {
    fn indices(number: u64) -> Range<u64> {
        (number * GROUP).max(1)..(number + 1) * GROUP
    }

    /// Moves the objects out of the `old` view, which goes, and leaves the `new` one mapped to `end`.
    fn move_objects(&self, mut old: View, new: &mut View, end: u64, to: Place, fields: &[Field]) {
        let (converter, from) = (
            Converter::new(&self.pool.fields(), fields),
            self.pool.place(),
        );
        for (number, &live) in (0..).zip(&self.live).filter(|(_, live)| **live != 0) {
            let indices = Self::indices(number);
            old.drop_below(from.of(indices.start) & !(HUGE_PAGE - 1));
            if to.of(indices.end) > new.end {
                old.drop_below(from.of(indices.start));
                new.stretch_to(end.min(to.of(indices.end) + TIGHT_STEP))
                    .unwrap_or_else(out_of_memory);
            }
            // SAFETY: both views cover the group, and the new one is fresh.
            unsafe { converter.convert(from, to, indices, live) };
        }
        old.drop_below(old.end);
        new.stretch_to(end).unwrap_or_else(out_of_memory);
    }
}

fn out_of_memory(_: Errno) {
    sys::die("out of memory while switching a pool")
}

impl Store {
    /// `live` tells, once nothing can change that, which objects of a group hold values.
    pub fn freeze(&mut self, pool: Handle, live: impl Fn(u64) -> u64) -> Frozen {
        room::release();
        EPOCH.fetch_add(1, SeqCst);
        pool.set_hidden(true);
        if let Some(generation) = pool.generation() {
            table().generations[generation.number as usize]
                .limit
                .store(0, SeqCst);
        }
        self.state(pool).view.protect(libc::PROT_READ);
        let live = (0..pool.groups_used()).map(|number| live(number) & !u64::from(number == 0));
        Frozen {
            pool,
            live: live.collect(),
        }
    }

    /// Lets a wide pool that was frozen carry on as it is.
    pub fn thaw(&mut self, Frozen { pool, .. }: Frozen) {
        self.state(pool).view.protect(sys::READ_WRITE);
        pool.set_hidden(false);
        EPOCH.fetch_add(1, SeqCst);
    }

    /// Moves a frozen pool into new records, or gives it back if there are no addresses left for them.
    /// `reserved` is the generation's number, if it is to have one of those that were kept aside.
    pub fn pack(
        &mut self,
        frozen: Frozen,
        layout: Layout,
        reserved: Option<u32>,
    ) -> Result<(), Frozen> {
        let (pool, record_bytes) = (frozen.pool, layout.record_bytes() as u64);
        let has_number = self.next_generation < MAX_GENERATIONS as u32;
        let Some((mut view, capacity)) = has_number
            .then(|| self.claim_records(pool, record_bytes))
            .flatten()
        else {
            return Err(frozen);
        };
        let fields = layout.fields();
        let generation: &Generation = Box::leak(Box::new(Generation {
            number: reserved.unwrap_or(self.next_generation),
            pool_base: view.start - record_bytes,
            capacity,
            first_fields: ((0..layout.stride()).step_by(8))
                .map(|offset| fields.partition_point(|field| field.start() < offset) as u16)
                .collect(),
            keeps_zero: fields.iter().all(|field| field.constant() == 0),
            layout,
        }));
        self.next_generation += 1;

        let (fields, mut old) = (generation.layout.fields(), self.state(pool).view);
        let end = view.start.max(generation.record(pool.limit()).0 + SLACK);
        let same_records = pool.generation().is_some()
            && pool.place().step == record_bytes
            && Converter::new(&pool.fields(), fields).changes_nothing();
        if view.grow_to(end).is_ok() && same_records && old.move_into(view).is_ok() {
            old.drop_below(old.end);
        } else {
            frozen.move_objects(old, &mut view, end, generation.place(), fields);
        }
        let descriptor = &table().generations[generation.number as usize];
        descriptor.pool_base.store(generation.pool_base, Relaxed);
        descriptor.limit.store(pool.limit(), Release);
        self.state(pool).view = view;
        pool.publish(Some(generation));
        Ok(())
    }

    /// Refills the wide view of a frozen pool. It is filled elsewhere, and moved in whole.
    pub fn unpack(&mut self, frozen: Frozen) {
        let pool = frozen.pool;
        let wide = View {
            start: pool.base(),
            end: sys::page_up(pool.address(pool.limit()).0),
        };
        let old = std::mem::replace(&mut self.state(pool).view, wide);
        let mut staged = View::empty(STAGING.start + wide.start % HUGE_PAGE);
        let (base, step, end) = (
            staged.start,
            pool.stride() as u64,
            staged.start + wide.len(),
        );
        _ = staged.grow_to(end);
        frozen.move_objects(
            old,
            &mut staged,
            end,
            Place { base, step },
            &wide_fields(pool.stride()),
        );
        if wide.len() > 0 {
            staged.move_into(wide).unwrap_or_else(out_of_memory);
        }
        pool.publish(None);
        pool.set_hidden(false);
    }
}
