//! Lets many small pools of one shape share a pool, and so a layout.
//!
//! A heap that is spread over hundreds of sites would otherwise never reach the threshold anywhere, and
//! code that serves them all would meet hundreds of pools.

use emitter::PoolId;

use super::shape::Shape;
use super::sites::Classifier;
use crate::policy::sites::{LATEST_MERGE, SHAPED_FROM, SMALLEST_FAMILY, forms_families};
use crate::store::Handle;

/// The pools that have had one shape.
#[derive(Default)]
pub struct Family {
    members: usize,
    /// The one that the others' sites move to.
    head: Option<PoolId>,
}

impl Classifier<'_> {
    /// `pool` is about to grow, so it leaves no free objects behind. Says whether its sites have moved
    /// instead. A planned layout is no bar: a rewritten file's would never be reached otherwise.
    pub(super) fn review_family(&mut self, pool: Handle) -> bool {
        let is_small = (SHAPED_FROM..=LATEST_MERGE).contains(&pool.wide_bytes());
        if !is_small || !pool.is_wide() || !self.may_share(pool.id) {
            return false;
        }
        // SAFETY: the pool is wide, and stays so while we hold the lock.
        let shape = unsafe { Shape::of(pool) };
        let before = self.origin(pool.id).shape.replace(shape);
        if before != Some(shape) {
            if let Some(family) = before.and_then(|it| self.sites.families.get_mut(&it)) {
                family.members -= 1;
                family.head.take_if(|head| *head == pool.id);
            }
            self.sites.families.entry(shape).or_default().members += 1;
        }
        let Family { members, head } = self.sites.families[&shape];
        if members < SMALLEST_FAMILY
            || !shape.is_structured
            || !forms_families(self.config.threshold, self.store.count())
        {
            return false;
        }
        let head = head.filter(|&head| self.may_share(head)).unwrap_or(pool.id);
        self.sites.families.entry(shape).or_default().head = Some(head);
        if head != pool.id {
            self.merge(pool.id, head);
        }
        head != pool.id
    }
}
