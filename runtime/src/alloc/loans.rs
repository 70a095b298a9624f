//! Lets a growing pool's sites use the free objects of an idle pool of the same stride.
//!
//! A few survivors keep every page of a pool from going back to the kernel, and glibc would give the
//! holes between them to any site. A loan lasts until the lender has no free object left.

use analysis::reason::Reason;
use emitter::PoolId;
use rustc_hash::FxHashMap;

use super::free::FreeList;
use super::sites::Classifier;
use super::table;
use crate::policy::memory::{
    JUDGED_FROM, SMALLEST_LOAN, WORTH_MOVING, is_worth_mixing, survey_interval,
};
use crate::store::{self, Handle};

#[derive(Default)]
pub struct Loans {
    /// The size of all pools at which the next survey is due.
    next_survey: u64,
    /// What the last one found, for the pools with enough to lend.
    trapped: FxHashMap<PoolId, Trapped>,
    /// Each borrower, with its lender.
    current: Vec<(PoolId, PoolId)>,
}

#[derive(Clone, Copy)]
struct Trapped {
    bytes: u64,
    /// The survey before found the same.
    is_idle: bool,
}

impl Loans {
    fn survey_if_due(&mut self) {
        let total = store::pooled_bytes();
        if total < self.next_survey {
            return;
        }
        self.next_survey = total + survey_interval(total);
        let may_lend = |pool: &Handle| {
            FreeList(*pool).has_partial_group() && pool.bytes_in_use() >= SMALLEST_LOAN
        };
        let survey = |pool: Handle| {
            let bytes = pool.bytes_of(FreeList(pool).trapped_objects());
            let is_idle = self
                .trapped
                .get(&pool.id)
                .is_some_and(|it| it.bytes == bytes);
            (bytes >= SMALLEST_LOAN).then_some((pool.id, Trapped { bytes, is_idle }))
        };
        self.trapped = store::all().filter(may_lend).filter_map(survey).collect();
    }
}

impl Classifier<'_> {
    /// `pool` is about to grow. Says whether its sites borrow instead.
    pub(super) fn borrow(&mut self, pool: Handle) -> bool {
        let keys = self
            .sites
            .origins
            .get(&pool.id)
            .map_or(&[][..], |it| &it.keys);
        if pool.wide_bytes() < JUDGED_FROM || keys.is_empty() {
            return false;
        }
        // It may have gained sites since the loan began.
        if let Some(&(_, lender)) = self
            .sites
            .loans
            .current
            .iter()
            .find(|loan| loan.0 == pool.id)
        {
            return table::send_to(keys, lender);
        }
        self.sites.loans.survey_if_due();
        let Some(lender) = self.lender_for(pool) else {
            return false;
        };
        self.sites.loans.current.push((pool.id, lender));
        table::send_to(&self.origin(pool.id).keys, lender);
        true
    }

    fn lender_for(&self, pool: Handle) -> Option<PoolId> {
        let idle = (self.sites.loans.trapped.iter())
            .map(|(&id, trapped)| (store::get(id), trapped))
            .filter(|(other, trapped)| trapped.is_idle && other.stride() == pool.stride());
        let total: u64 = idle.clone().map(|(_, trapped)| trapped.bytes).sum();
        let shape = |pool: Handle| self.sites.origins.get(&pool.id)?.shape;
        let stays_wide =
            |pool: Handle| pool.generation().is_none() && self.policy.obstacle(pool.id).is_some();
        let is_harmless = |lender: Handle| {
            let is_alike = shape(pool)
                .zip(shape(lender))
                .is_some_and(|(a, b)| a.resembles(b));
            stays_wide(lender)
                || !self.must_stay_wide(pool.id)
                    && (is_alike && !stays_wide(pool)
                        || is_worth_mixing(total, lender.wide_bytes()))
        };
        idle.filter(|&(other, _)| {
            total >= WORTH_MOVING as u64
                && other.id != pool.id
                && other.object_bytes() >= pool.object_bytes()
                && is_harmless(other)
        })
        .max_by_key(|(_, trapped)| trapped.bytes)
        .map(|(lender, _)| lender.id)
    }

    /// The user has asked for it, so its objects may not end up in a compressed pool either.
    fn must_stay_wide(&self, id: PoolId) -> bool {
        matches!(
            self.policy.obstacle(id),
            Some(Reason::Excluded | Reason::NotPlanned)
        )
    }

    /// `lender` has no free object left. Says whether any sites have gone home.
    pub(super) fn recall_loans(&mut self, lender: PoolId) -> bool {
        let Loans {
            trapped, current, ..
        } = &mut self.sites.loans;
        trapped.remove(&lender);
        let before = current.len();
        for (borrower, _) in current.extract_if(.., |loan| loan.1 == lender) {
            table::send_to(&self.sites.origins[&borrower].keys, borrower);
        }
        current.len() < before
    }
}
