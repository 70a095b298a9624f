//! Decides which pool a site's objects go to.

use std::collections::hash_map::Entry;

use analysis::layout::stride_of;
use analysis::reason::Reason;
use analysis::site::Site;
use emitter::PoolId;
use rustc_hash::FxHashMap;

use super::blocks::{Blocks, Candidate, Request};
use super::family::Family;
use super::loans::Loans;
use super::probation::Probations;
use super::shape::Shape;
use super::shrinking;
use super::table::{self, Frame, first_key, kind, next_key};
use crate::config::Config;
use crate::jit::Jit;
use crate::plan::{Planned, block_class, size_class};
use crate::policy::Policy;
use crate::policy::sites::{self as rules, MAX_WRAPPER_FRAME, MAX_WRAPPERS, YOUTH};
use crate::store::{self, Handle, Store};

#[derive(Default)]
pub struct Sites {
    /// Each site's size classes, with their pools once they have their own.
    pub(super) sizes: FxHashMap<Site, Vec<(usize, Option<PoolId>)>>,
    /// By stride, the pools of sites on probation.
    shared: FxHashMap<usize, PoolId>,
    /// By stride and by whether sizes are whole words, the pools of sites that came too late for their own.
    overflow: FxHashMap<(usize, bool), PoolId>,
    pub(super) families: FxHashMap<Shape, Family>,
    pub(super) loans: Loans,
    probations: Probations,
    /// For a return address, the size of its frame and whether it is in a wrapper.
    frames: FxHashMap<u64, Option<(u64, bool)>>,
    pub origins: FxHashMap<PoolId, Origin>,
    pub blocks: Blocks,
}

/// Where a pool's objects come from.
#[derive(Default)]
pub struct Origin {
    pub sites: Vec<Site>,
    /// What its first object asked for, unless a plan has made it.
    pub size: Option<usize>,
    /// Its sites ask for blocks of several sizes.
    pub variable_size: bool,
    /// The table's entries that belong to it, even while they borrow from another pool.
    pub keys: Vec<u64>,
    /// That of its latest objects, when it was last wide and small.
    pub(super) shape: Option<Shape>,
    /// Its size when its waste was last judged.
    pub(super) judged_bytes: u64,
    /// Its sites have gone to the allocator underneath.
    pub(super) is_abandoned: bool,
    /// Its sites have nothing in common but their size.
    pub(super) is_overflow: bool,
}

/// All that deciding on a site takes.
pub struct Classifier<'a> {
    pub sites: &'a mut Sites,
    pub config: &'a Config,
    pub policy: &'a mut Policy,
    pub store: &'a mut Store,
    pub jit: &'a mut Jit,
    pub plan: &'a mut Planned,
}

/// One return address of the calls that have led to an allocation.
struct Call {
    frame: Frame,
    site: Site,
}

/// Has the table look through all but the last of so many `calls`. Returns the key that this leads to.
fn enter_wrappers(first: u64, calls: &[Call], depth: usize) -> u64 {
    (calls.windows(2).take(depth - 1)).fold(first, |key, pair| {
        let distance = pair[1].frame.stack - pair[0].frame.stack;
        table::insert(key, (kind::WRAPPER, 0), distance as u16);
        if key == first {
            table::vote_for_wrapper(pair[0].frame, distance as u16);
        }
        next_key(key, pair[1].frame.return_address())
    })
}

impl Classifier<'_> {
    pub(super) fn origin(&mut self, pool: PoolId) -> &mut Origin {
        self.sites.origins.entry(pool).or_default()
    }

    /// `pool` is about to grow. Says whether any sites have been sent elsewhere instead.
    pub fn divert(&mut self, pool: Handle) -> bool {
        self.sites.probations.wake(pool);
        self.recall_loans(pool.id)
            || (self.sites.origins.get_mut(&pool.id))
                .is_some_and(|origin| shrinking::review(pool, origin, self.policy))
            || self.review_family(pool)
            || self.borrow(pool)
    }

    /// Decides on a site at its first allocation, and again at the end of its youth or probation.
    /// Returns its kind and its pool. An error is why no site can be decided on.
    pub fn classify(&mut self, size: usize, frame: Frame) -> Result<(u16, PoolId), Reason> {
        let object_bytes = size.next_multiple_of(8);
        let key = first_key(frame.return_address(), size);
        if (self.jit.text.modules.find(frame.return_address())?).is_some_and(|it| it.is_loader) {
            return Ok(table::insert(key, (kind::LOADER, 0), 0));
        }
        let (calls, wrappers) = self.calls(frame);
        let path: Vec<Site> = calls.iter().map(|call| call.site.clone()).collect();
        let (depth, site, planned) =
            self.plan
                .find(&path, size_class(size))
                .unwrap_or((wrappers + 1, wrappers, None));
        let key = enter_wrappers(key, &calls, depth);
        if let Some(call) = calls.get(depth - 1).filter(|_| depth <= 2) {
            let keys = self
                .jit
                .allocations
                .entry(call.frame.return_address())
                .or_default();
            if !keys.contains(&key) {
                keys.push(key);
            }
        }
        let before = table::kind_of(key);
        let served = before == Some(kind::PROBATION);
        if before == Some(kind::YOUNG) {
            self.review_size(object_bytes);
        }
        let planned =
            planned.and_then(|position| self.plan.pool(position, self.store, self.policy));
        if let Some(sites) = planned.map(|pool| &mut self.origin(pool).sites)
            && !sites.contains(&path[site])
        {
            sites.push(path[site].clone());
        }
        let shared = self
            .sites
            .shared
            .get(&stride_of(size))
            .map(|&it| store::get(it));
        let is_earned =
            served && shared.is_none_or(|shared| self.sites.probations.end(key, shared));
        let pool = planned.or_else(|| self.own_pool(path.get(..=site)?, size, is_earned));
        if served
            && pool.is_some()
            && let Some(shared) = shared
        {
            self.sites.probations.release(key, shared);
        }
        if let Some(keys) = pool.map(|pool| &mut self.origin(pool).keys)
            && !keys.contains(&key)
        {
            keys.push(key);
        }
        let answer = match pool {
            Some(pool) if self.origin(pool).is_abandoned => (kind::UNDERNEATH, pool),
            Some(pool) if self.config.stress.is_some() => (kind::STRESS, pool),
            Some(pool) if before != Some(kind::YOUNG) && size == object_bytes => {
                return Ok(table::insert(key, (kind::YOUNG, pool), YOUTH));
            }
            Some(pool) => (kind::POOL, pool),
            None if served => (kind::POOL, self.shared_pool(object_bytes)?),
            None => {
                let shared = self.shared_pool(object_bytes)?;
                self.sites.probations.start(key, store::get(shared));
                (kind::PROBATION, shared)
            }
        };
        Ok(table::insert(key, answer, rules::probation(size)))
    }

    /// The key of a block's site, which is a candidate from now on, and the pool that a plan has for it.
    /// `None` if no site is known, or it is the loader's.
    pub fn find_candidate(
        &mut self,
        request: Request,
        frame: Frame,
    ) -> Option<(u64, Option<PoolId>)> {
        let first = first_key(frame.return_address(), request.class());
        let module = self.jit.text.modules.find(frame.return_address());
        if !module.is_ok_and(|it| it.is_some_and(|it| !it.is_loader)) {
            table::insert(first, (kind::UNDERNEATH, 0), 0);
            return None;
        }
        let (calls, wrappers) = self.calls(frame);
        let mut path: Vec<Site> = calls.iter().map(|call| call.site.clone()).collect();
        let classes = [Some(request.bytes), None].map(block_class);
        let planned = classes
            .iter()
            .find_map(|&class| self.plan.find(&path, class));
        let (depth, site, planned) = planned.unwrap_or((wrappers + 1, wrappers, None));
        let key = enter_wrappers(first, &calls, depth);
        path.truncate(site + 1);
        let cells = planned.map(|it| self.plan.cells_at(it));
        (self.sites.blocks.candidates.entry(key))
            .or_insert_with(|| Candidate::new(path, cells.map(|it| it.0)));
        let planned = planned.filter(|_| cells.is_some_and(|it| it.1));
        Some((
            key,
            planned.and_then(|it| self.plan.pool(it, self.store, self.policy)),
        ))
    }

    /// The calls from the allocator's outwards, as far as could matter, and how many of the first
    /// are inside wrappers.
    fn calls(&mut self, mut frame: Frame) -> (Vec<Call>, usize) {
        let (mut calls, mut wrappers) = (Vec::new(), 0);
        let beyond = if self.plan.is_empty() {
            0
        } else {
            analysis::plan::MAX_PATH
        };
        while let Ok(Some(module)) = self.jit.text.modules.find(frame.return_address()) {
            let site = module.site(frame.return_address());
            calls.push(Call { frame, site });
            let Some((caller, is_wrapper)) = self.caller(frame) else {
                break;
            };
            wrappers +=
                usize::from(is_wrapper && wrappers + 1 == calls.len() && wrappers < MAX_WRAPPERS);
            if calls.len() > wrappers + beyond {
                break;
            }
            frame = caller;
        }
        let wrappers = wrappers.min(calls.len().saturating_sub(1));
        (calls, wrappers)
    }

    /// The next frame, if the table can step to it, and whether `frame` returns into a wrapper.
    fn caller(&mut self, frame: Frame) -> Option<(Frame, bool)> {
        let (address, text) = (frame.return_address(), &self.jit.text);
        let module = text.modules.at(address)?;
        // SAFETY: a frame is that of a call that this thread is in.
        let caller = unsafe { module.unwind(address, frame.stack, frame.frame) };
        let caller = caller.map(|(stack, frame)| Frame { stack, frame })?;
        let distance = Some(caller.stack.wrapping_sub(frame.stack))
            .filter(|it| (8..MAX_WRAPPER_FRAME).contains(it));
        let known = self.sites.frames.entry(address).or_insert_with(|| {
            let function = module
                .function_at(address - 1)
                .filter(|it| it.contains(&address))?;
            let (distance, offset) = (distance?, (address - function.start) as usize);
            Some((
                distance,
                analysis::wrapper::is_wrapper(&text.original(function), offset),
            ))
        });
        // A frame whose size varies has no fixed step.
        *known = known.filter(|known| Some(known.0) == distance);
        known.map(|(_, is_wrapper)| (caller, is_wrapper))
    }

    /// `path` runs from the call to the allocator, through its wrappers, to the site.
    fn own_pool(&mut self, path: &[Site], size: usize, earned: bool) -> Option<PoolId> {
        let (class, site, pools) = (size_class(size), path.last()?, self.store.count());
        let has_room = rules::has_room(pools - self.sites.shared.len() - self.sites.overflow.len());
        let excluded = || path.iter().any(|site| self.config.exclude.contains(site));
        let sizes = self.sites.sizes.entry(site.clone()).or_default();
        let position = sizes
            .iter()
            .position(|size| size.0 == class)
            .unwrap_or_else(|| {
                sizes.push((class, None));
                sizes.len() - 1
            });
        let is_due = sizes[position].1.is_none() && (earned || rules::is_free(pools, position));
        if is_due && has_room {
            let pool = *sizes[position].1.insert(self.store.new_pool(size)?);
            let origin = self.sites.origins.entry(pool).or_default();
            (origin.sites, origin.size) = (vec![site.clone()], Some(size));
            self.policy
                .set_wide(pool, excluded().then_some(Reason::Excluded));
        } else if is_due && !excluded() {
            // Sizes between whole words are mostly text, which would keep the structures wide.
            let pool = match self
                .sites
                .overflow
                .entry((stride_of(size), size.is_multiple_of(8)))
            {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(unknown) => *unknown.insert(self.store.new_pool(stride_of(size))?),
            };
            sizes[position].1 = Some(pool);
            let origin = self.sites.origins.entry(pool).or_default();
            origin.sites.push(site.clone());
            origin.is_overflow = true;
        }
        for pool in sizes.iter().filter_map(|size| size.1) {
            self.sites.origins.entry(pool).or_default().variable_size |= sizes.len() > 1;
        }
        sizes[position].1
    }

    fn shared_pool(&mut self, object_bytes: usize) -> Result<PoolId, Reason> {
        let stride = stride_of(object_bytes);
        if !self.sites.shared.contains_key(&stride) {
            let pool = self.store.new_pool(stride).ok_or(Reason::OutOfSpace)?;
            self.policy.set_wide(pool, Some(Reason::Shared));
            self.sites.shared.insert(stride, pool);
        }
        Ok(self.sites.shared[&stride])
    }
}
