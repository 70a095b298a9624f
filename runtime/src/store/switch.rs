//! Changes the view that a pool's chunks are brought to. No object moves here, so that takes no time.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use analysis::layout::Layout;
use emitter::descriptors::MAX_GENERATIONS;

use super::{EPOCH, Generation, Handle, Store, routes, table};
use crate::os::phase::THREADED;

impl Handle {
    /// Tells the generic routines of the present layout, and of whether there are threads.
    pub fn publish_routes(self) {
        let build = |it| routes::build(self, it, THREADED.load(Relaxed));
        table().routes[usize::from(self.id)].store(self.generation().map_or(0, build), SeqCst);
    }
}

impl Store {
    fn switch(&mut self, pool: Handle, generation: Option<&'static Generation>) {
        self.trim(pool);
        let (table, limit) = (table(), pool.limit());
        if let Some(old) = pool.generation() {
            table.generations[old.number as usize]
                .limit
                .store(0, SeqCst);
        }
        if let Some(new) = generation {
            let descriptor = &table.generations[new.number as usize];
            descriptor.pool_base.store(new.pool_base, Relaxed);
            descriptor.limit.store(limit, Release);
            self.state(pool).latest = generation;
        }
        let pointer = generation.map_or(std::ptr::null(), std::ptr::from_ref);
        pool.pool.generation.store(pointer.cast_mut(), SeqCst);
        pool.publish_routes();
        table.hidden[usize::from(pool.id)].store(generation.is_some().into(), SeqCst);
        self.restart_view(pool);
        EPOCH.fetch_add(1, SeqCst);
    }

    /// Gives a pool a new generation, and says whether there were addresses left for one. `reserved` is its
    /// number, if it is to have one of those that were kept aside.
    pub fn pack(&mut self, pool: Handle, layout: Layout, reserved: Option<u32>) -> bool {
        let record_bytes = layout.record_bytes() as u64;
        let has_number = self.next_generation < MAX_GENERATIONS as u32;
        let Some((start, capacity)) = has_number
            .then(|| self.claim_records(pool, record_bytes))
            .flatten()
        else {
            return false;
        };
        let fields = layout.fields();
        let generation = Box::leak(Box::new(Generation {
            number: reserved.unwrap_or(self.next_generation),
            pool_base: start - record_bytes,
            capacity,
            first_fields: ((0..layout.stride()).step_by(8))
                .map(|offset| fields.partition_point(|field| field.start() < offset) as u16)
                .collect(),
            keeps_zero: fields.iter().all(|field| field.constant() == 0),
            layout,
        }));
        self.next_generation += 1;
        self.switch(pool, Some(generation));
        true
    }

    pub fn unpack(&mut self, pool: Handle) {
        self.switch(pool, None);
    }

    /// The layout that a pool had last, while any of its chunks is still in records.
    pub fn lingering_layout(&mut self, pool: Handle) -> Option<&'static Layout> {
        let latest = self.state(pool).latest.filter(|_| !pool.is_wide());
        latest.map(|it| &it.layout)
    }
}
