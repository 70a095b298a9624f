//! Follows a plan.
//!
//! A plan only says which sites share a pool, what layout to start with and where to patch. The
//! layout is taken while the pool is empty or if its objects fit, and every value and access is
//! checked as ever.

pub mod accesses;
pub mod layouts;

use std::collections::BTreeMap;

use analysis::layout::{Encoding, Field, MAX_OBJECT_BYTES};
use analysis::plan::{self, Access, Blocks, Plan};
use analysis::reason::Reason;
use analysis::site::Site;
use emitter::PoolId;
use rustc_hash::FxHashMap;

use crate::config::Config;
use crate::jit::Jit;
use crate::policy::{self, Policy};
use crate::store::{self, Handle, Store};

/// The callers that follow a site, and the position of the pool that it then feeds.
type CallPath = (Vec<Site>, usize);

pub struct Planned {
    pools: Vec<plan::Pool>,
    blocks: BTreeMap<usize, Blocks>,
    /// The pool that each of those has become.
    made: Vec<Option<PoolId>>,
    /// By site and size class.
    paths: FxHashMap<(Site, usize), Vec<CallPath>>,
    accesses: Vec<Access>,
    /// It gives layouts and accesses, and not only which sites share a pool.
    has_layouts: bool,
    short_indices: bool,
    /// The position that each pool was made for.
    positions: FxHashMap<PoolId, usize>,
    /// The reserved generations that have been used.
    used_generations: Vec<u32>,
}

/// Sizes that may share a pool have one class. A structure with a pointer has a multiple of 8
/// bytes, so the sizes between are kept apart from it.
pub fn size_class(size: usize) -> usize {
    size.next_multiple_of(8) - usize::from(!size.is_multiple_of(8))
}

/// The class of blocks of this size, or of any, which no object has.
pub fn block_class(bytes: Option<u64>) -> usize {
    bytes.map_or(0, |it| (it as usize).max(MAX_OBJECT_BYTES + 1))
}

pub fn class_of(object_bytes: usize, blocks: Option<&Blocks>) -> usize {
    blocks.map_or(size_class(object_bytes), |it| block_class(it.bytes))
}

impl Planned {
    pub fn new(plan: Option<Plan>, config: &Config) -> Self {
        let mut plan = plan.unwrap_or_else(|| Plan::new(Vec::new(), Vec::new(), Vec::new()));
        let mut paths = FxHashMap::<_, Vec<_>>::default();
        for (position, pool) in plan.pools.iter_mut().enumerate() {
            let class = class_of(pool.object_bytes, plan.blocks.get(&position));
            for (site, callers) in pool.sites.iter().filter_map(|path| path.split_first()) {
                pool.exclude |= config.exclude.contains(site);
                let known = paths.entry((site.clone(), class));
                known.or_default().push((callers.to_vec(), position));
            }
        }
        Self {
            made: vec![None; plan.pools.len()],
            pools: plan.pools,
            blocks: plan.blocks,
            paths,
            accesses: plan.accesses,
            has_layouts: config.planned_layouts,
            short_indices: config.short_indices,
            positions: FxHashMap::default(),
            used_generations: Vec::new(),
        }
    }

    pub fn redirect(&mut self, from: PoolId, into: PoolId) {
        for made in self.made.iter_mut().filter(|made| **made == Some(from)) {
            *made = Some(into);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.pools.is_empty()
    }

    /// Whether it has a layout for any cells.
    pub fn has_blocks(&self) -> bool {
        self.has_layouts && self.blocks.keys().any(|&it| self.pools[it].is_compressed())
    }

    /// The size of the cells at a position, and whether their blocks have a pool whatever they hold.
    pub fn cells_at(&self, position: usize) -> (usize, bool) {
        let pool = &self.pools[position];
        (
            pool.object_bytes,
            pool.exclude || self.has_layouts && pool.is_compressed(),
        )
    }

    /// Looks for a planned site among return addresses, innermost first. Returns how many of them
    /// decide the pool, which of them is the site, and the planned pool if there is one for them.
    pub fn find(&self, stack: &[Site], class: usize) -> Option<(usize, usize, Option<usize>)> {
        let paths = |(site, address): (usize, &Site)| {
            Some((site, self.paths.get(&(address.clone(), class))?))
        };
        let (site, paths) = stack.iter().enumerate().find_map(paths)?;
        let callers = &stack[site + 1..];
        let matching = paths.iter().filter(|path| callers.starts_with(&path.0));
        let pool = matching.max_by_key(|path| path.0.len());
        let deciding = |(path, _): &CallPath| {
            let shared = path.iter().zip(callers).take_while(|(a, b)| a == b).count();
            path.len().min(1 + shared)
        };
        let depth = paths.iter().map(deciding).max()?.min(callers.len());
        Some((site + 1 + depth, site, pool.map(|path| path.1)))
    }

    /// The pool for a position in the plan, which is made when it is first asked for.
    pub fn pool(
        &mut self,
        position: usize,
        store: &mut Store,
        policy: &mut Policy,
    ) -> Option<PoolId> {
        let planned = &self.pools[position];
        if self.made[position].is_none() && policy::sites::has_room(store.count()) {
            let id = match self.blocks.get(&position) {
                Some(_) => store.new_pool_of_blocks(Some(planned.object_bytes))?,
                None => store.new_pool(planned.object_bytes)?,
            };
            policy.set_wide(id, planned.exclude.then_some(Reason::Excluded));
            if planned.is_compressed() && self.has_layouts {
                policy.set_planned_layout(id);
            }
            self.positions.insert(id, position);
            self.made[position] = Some(id);
        }
        self.made[position]
    }

    /// The plan's entry that a pool was made for.
    pub fn entry(&self, id: PoolId) -> Option<&plan::Pool> {
        Some(&self.pools[*self.positions.get(&id)?])
    }

    pub fn blocks_of(&self, id: PoolId) -> Option<Blocks> {
        self.blocks.get(self.positions.get(&id)?).copied()
    }

    /// The fields that a pool is to start with, as the plan has them.
    fn layout(&self, id: PoolId) -> Option<&[Field]> {
        let entry = self.entry(id)?;
        (entry.is_compressed() && self.has_layouts).then_some(&entry.fields)
    }

    /// Like [`Self::layout`], with live pools for targets.
    pub fn fields(
        &mut self,
        id: PoolId,
        store: &mut Store,
        policy: &mut Policy,
    ) -> Option<Vec<Field>> {
        let mut fields = self.layout(id)?.to_vec();
        // Cells that have never been touched are zeros, and must be in a record too.
        if store::get(id).has_blocks() && fields.iter().any(|it| it.constant() != 0) {
            return None;
        }
        for field in &mut fields {
            if self.short_indices {
                layouts::shorten_index(field);
            }
            if let Encoding::Index { target, .. } = &mut field.encoding {
                match self.pool(usize::from(*target), store, policy) {
                    Some(id) => *target = id,
                    None => field.encoding = Encoding::Window,
                }
            }
        }
        Some(fields)
    }

    /// Patches the planned accesses to a pool that has just been compressed.
    pub fn patch(&self, pool: Handle, jit: &mut Jit) {
        let position = self.positions.get(&pool.id).filter(|_| self.has_layouts);
        let (fields, mut addresses) = (self.layout(pool.id).unwrap_or_default(), Vec::new());
        for access in self.accesses.iter().filter(|it| Some(&it.pool) == position) {
            let Some(address) = jit.text.locate(&access.at) else {
                continue;
            };
            let instruction = jit.text.instruction(address);
            let offsets = accesses::offsets_of(&instruction, access.offset, pool.stride(), fields);
            let base = accesses::base_offset_of(&instruction, access.offset, &offsets);
            for &offset in &offsets {
                jit.facts.learn(address, pool.id, offset, base);
            }
            if !offsets.is_empty() {
                jit.retire_around(address);
                addresses.push(address);
            }
        }
        // Last first, because a short jump borrows the bytes after it.
        addresses.sort_unstable();
        for address in addresses.into_iter().rev() {
            _ = jit.patch(address);
        }
    }
}
