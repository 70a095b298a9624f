//! Notices that sites feed one structure, and lets them share a pool from then on.
//!
//! Inlining gives one `malloc` in the source many sites. With a pool each, every link would have
//! several targets and every access several tests. The sign is a link between objects of one size
//! that carries on as a chain would. Objects that exist already stay where they are, as outliers,
//! so the sooner this is seen the better.

use analysis::reason::Reason;
use emitter::PoolId;

use super::Handle;
use crate::engine::Engine;

/// Pools are reviewed each time they grow, until they are this large.
const LATEST: u64 = 512 << 10;
const SAMPLE: u64 = 128;
/// How many pools of one size are reviewed for a new site.
const NEWEST: usize = 8;

/// The links from a wide pool's latest objects to objects of the same size: (offset, pool).
fn links(pool: Handle) -> Vec<(usize, PoolId)> {
    let end = pool.wide_bytes() / pool.stride() as u64;
    let mut links = Vec::new();
    for index in end.saturating_sub(SAMPLE).max(1)..end {
        for offset in (0..pool.object_bytes()).step_by(8) {
            // SAFETY: the pool is wide, and stays so while we hold the lock.
            let value =
                unsafe { ((pool.address(index) + offset as u64) as *const u64).read_volatile() };
            let target = super::containing(value).filter(|target| {
                target.object_bytes() == pool.object_bytes() && target.index_of(value).is_some()
            });
            if let Some(target) = target.filter(|target| !links.contains(&(offset, target.id))) {
                links.push((offset, target.id));
            }
        }
    }
    links
}

impl Engine {
    fn may_merge(&self, id: PoolId) -> bool {
        let state = &self.pools[usize::from(id)];
        state.stays_wide.is_none() && self.planned_layout(id).is_none()
    }

    /// A new site's objects have no links yet, but older objects have links to them.
    pub fn review_size(&mut self, object_bytes: usize) {
        let alike = (0..self.pools.len() as PoolId)
            .filter(|&id| super::get(id).object_bytes() == object_bytes);
        alike
            .rev()
            .take(NEWEST)
            .for_each(|id| self.review_links(id));
    }

    pub(super) fn review_links(&mut self, id: PoolId) {
        let pool = super::get(id);
        if pool.wide_bytes() > LATEST || pool.generation().is_some() || !self.may_merge(id) {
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
                super::get(other).generation().is_none()
                    && links(super::get(other))
                        .iter()
                        .any(|link| link.0 == offset || link.1 == id)
            };
            if alternative || carries_on() {
                group.push(other);
            }
        }
        let into = *group
            .iter()
            .max_by_key(|&&member| super::get(member).wide_bytes())
            .expect("the group has the pool itself");
        for &from in group
            .iter()
            .filter(|&&member| member != into && super::get(member).wide_bytes() <= LATEST)
        {
            let state = self.state(from);
            state.stays_wide = Some(Reason::Merged);
            let (sites, variable_size) = (std::mem::take(&mut state.sites), state.variable_size);
            let known = &mut self.state(into).sites;
            known.retain(|site| !sites.contains(site));
            known.extend(sites);
            self.state(into).variable_size &= variable_size;
            self.sites.redirect(from, into);
            self.plan.redirect(from, into);
        }
    }
}
