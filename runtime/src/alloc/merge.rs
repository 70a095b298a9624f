//! Notices that sites feed one structure, and lets them share a pool from then on.
//!
//! Inlining gives one `malloc` in the source many sites. With a pool each, every link would have
//! several targets and every access several tests. The sign is a link between objects of one size
//! that carries on as a chain would. Objects that exist already stay where they are, as outliers,
//! so the sooner this is seen the better.

use std::mem::take;

use analysis::reason::Reason;
use emitter::PoolId;

use super::sites::{Classifier, Origin};
use super::table;
use crate::policy::sites::{LATEST_MERGE, MERGE_CANDIDATES, MERGE_SAMPLE};
use crate::store::{self, Handle};

/// The links from a wide pool's latest objects to objects of the same size: (offset, pool).
fn links(pool: Handle) -> Vec<(usize, PoolId)> {
    let end = pool.objects();
    let mut links = Vec::new();
    for index in end.saturating_sub(MERGE_SAMPLE).max(1)..end {
        for offset in (0..pool.object_bytes()).step_by(8) {
            // SAFETY: the pool is wide, and stays so while we hold the lock.
            let value = unsafe { pool.address(index).word(offset) };
            let target = store::containing(value).filter(|target| {
                target.object_bytes() == pool.object_bytes() && target.index_of(value).is_some()
            });
            if let Some(target) = target.filter(|target| !links.contains(&(offset, target.id))) {
                links.push((offset, target.id));
            }
        }
    }
    links
}

impl Classifier<'_> {
    /// A plan has followed the links already.
    fn may_merge(&self, id: PoolId) -> bool {
        self.may_share(id) && !self.policy.has_planned_layout(id)
    }

    pub(super) fn may_share(&self, id: PoolId) -> bool {
        let is_apart = |origin: &Origin| origin.is_overflow || origin.is_abandoned;
        self.policy.stays_wide(id).is_none()
            && !store::get(id).has_blocks()
            && !self.sites.origins.get(&id).is_some_and(is_apart)
    }

    /// A new site's objects have no links yet, but older objects have links to them.
    pub(super) fn review_size(&mut self, object_bytes: usize) {
        let alike = (0..self.store.count() as PoolId)
            .filter(|&id| store::get(id).object_bytes() == object_bytes);
        alike
            .rev()
            .take(MERGE_CANDIDATES)
            .for_each(|id| self.review_links(id));
    }

    pub fn review_links(&mut self, id: PoolId) {
        let pool = store::get(id);
        if pool.wide_bytes() > LATEST_MERGE || !pool.is_wide() || !self.may_merge(id) {
            return;
        }
        let outgoing = links(pool);
        let mut group = vec![id];
        for &(offset, other) in &outgoing {
            if group.contains(&other) || !self.may_merge(other) {
                continue;
            }
            let alternative = outgoing
                .iter()
                .any(|&link| link.0 == offset && link.1 != other);
            let carries_on = || {
                store::get(other).is_wide()
                    && links(store::get(other))
                        .iter()
                        .any(|link| link.0 == offset || link.1 == id)
            };
            if alternative || carries_on() {
                group.push(other);
            }
        }
        let into = *group
            .iter()
            .max_by_key(|&&member| store::get(member).wide_bytes())
            .expect("the group has the pool itself");
        for &from in group
            .iter()
            .filter(|&&member| member != into && store::get(member).wide_bytes() <= LATEST_MERGE)
        {
            self.merge(from, into);
        }
    }

    /// Gives the sites of one pool to another of the same size, for good.
    pub(super) fn merge(&mut self, from: PoolId, into: PoolId) {
        self.policy.set_wide(from, Some(Reason::Merged));
        let origin = self.origin(from);
        let (sites, keys) = (take(&mut origin.sites), take(&mut origin.keys));
        let variable_size = origin.variable_size;
        for site in &sites {
            let sizes = self.sites.sizes.get_mut(site).into_iter().flatten();
            sizes
                .filter(|size| size.1 == Some(from))
                .for_each(|size| size.1 = Some(into));
        }
        table::send_to(&keys, into);
        let origin = self.origin(into);
        origin.sites.retain(|site| !sites.contains(site));
        origin.sites.extend(sites);
        origin.keys.extend(keys);
        origin.variable_size &= variable_size;
        self.plan.redirect(from, into);
    }
}
