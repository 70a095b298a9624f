//! Follows a plan, and writes one down.
//!
//! A plan only says which sites share a pool, what layout to start with and where to patch. The
//! layout is taken while the pool is empty or if its objects fit, and every value and access is
//! checked as ever.

use std::collections::BTreeMap;

use analysis::layout::{Encoding, Field};
use analysis::plan::{self, Access, Plan};
use analysis::reason::Reason;
use analysis::site::Site;
use emitter::PoolId;
use iced_x86::Instruction;
use rustc_hash::FxHashMap;

use crate::config::Mode;
use crate::engine::Engine;
use crate::heap::sites::size_class;
use crate::program::Mapped;
use crate::{pool, standalone};

/// The callers that follow a site, and the position of the pool that it then feeds.
type CallPath = (Vec<Site>, usize);

#[derive(Default)]
pub struct Planned {
    pools: Vec<plan::Pool>,
    /// The pool that each of those has become.
    made: Vec<Option<PoolId>>,
    /// By site and size class.
    paths: FxHashMap<(Site, usize), Vec<CallPath>>,
    accesses: Vec<Access>,
}

impl Planned {
    pub fn new(plan: Plan) -> Self {
        let mut paths = FxHashMap::<_, Vec<_>>::default();
        for (position, pool) in plan.pools.iter().enumerate() {
            for (site, callers) in pool.sites.iter().filter_map(|path| path.split_first()) {
                paths
                    .entry((site.clone(), size_class(pool.object_bytes)))
                    .or_default()
                    .push((callers.to_vec(), position));
            }
        }
        Self {
            made: vec![None; plan.pools.len()],
            pools: plan.pools,
            paths,
            accesses: plan.accesses,
        }
    }

    pub fn redirect(&mut self, from: PoolId, into: PoolId) {
        self.made
            .iter_mut()
            .filter(|made| **made == Some(from))
            .for_each(|made| *made = Some(into));
    }

    pub fn len(&self) -> usize {
        self.pools.len()
    }

    pub fn is_empty(&self) -> bool {
        self.pools.is_empty()
    }

    /// Looks for a planned site among return addresses, innermost first. Returns how many of them
    /// decide the pool, which of them is the site, and the planned pool if there is one for them.
    pub fn find(&self, stack: &[Site], size: usize) -> Option<(usize, usize, Option<usize>)> {
        let paths = |(site, address): (usize, &Site)| {
            Some((site, self.paths.get(&(address.clone(), size_class(size)))?))
        };
        let (site, paths) = stack.iter().enumerate().find_map(paths)?;
        let callers = &stack[site + 1..];
        let pool = paths
            .iter()
            .filter(|path| callers.starts_with(&path.0))
            .max_by_key(|path| path.0.len());
        let deciding = |path: &[Site]| {
            path.len()
                .min(1 + path.iter().zip(callers).take_while(|(a, b)| a == b).count())
        };
        let depth = paths
            .iter()
            .map(|path| deciding(&path.0))
            .max()?
            .min(callers.len());
        Some((site + 1 + depth, site, pool.map(|path| path.1)))
    }
}

/// Where in an object a planned access may start, likeliest first. Empty if it cannot be emitted.
pub fn offsets_of(
    instruction: &Instruction,
    planned: Option<u16>,
    stride: usize,
    fields: &[Field],
) -> Vec<usize> {
    match (emitter::operand_of(instruction), planned) {
        (None, _) if !crate::code::is_plain_string(instruction) => Vec::new(),
        (_, Some(offset)) => vec![offset.into()],
        (None, None) => vec![0],
        (Some(operand), None) => {
            let likeliest = Some(instruction.memory_displacement64() as usize);
            let mut offsets: Vec<usize> = (likeliest.filter(|&offset| offset < stride).into_iter())
                .chain((0..=stride.saturating_sub(operand.size)).step_by(operand.size.min(8)))
                .collect();
            // Programs seldom touch a part of a pointer.
            offsets.sort_by_key(|&offset| {
                let holds = |field: &Field| usize::from(field.offset) / 8 == offset / 8;
                operand.size < 8 && fields.iter().any(|it| it.is_pointer() && holds(it))
            });
            offsets
        }
    }
}

/// Where in the object the base register of an access with these [`offsets_of`] is likely to point.
/// An array that lies past the displacement has a base that points to it.
pub fn base_offset_of(instruction: &Instruction, planned: Option<u16>, offsets: &[usize]) -> i32 {
    let displacement = instruction.memory_displacement64() as usize;
    let first = offsets.first().filter(|_| planned.is_none());
    first.map_or(0, |first| first.saturating_sub(displacement) as i32)
}

/// `--index-bits 16`, for a planned field.
pub fn shorten_index(field: &mut Field) {
    if let Encoding::Index {
        bytes,
        outliers: false,
        ..
    } = &mut field.encoding
    {
        *bytes = 2;
    }
}

impl Engine {
    pub fn planned_pool(&mut self, position: usize) -> Option<PoolId> {
        if self.plan.made[position].is_none() && self.has_room_for_pool() {
            let id = self.new_pool(self.plan.pools[position].object_bytes)?;
            let (planned, state) = (&self.plan.pools[position], &mut self.pools[usize::from(id)]);
            let excluded = planned.exclude
                || planned
                    .sites
                    .iter()
                    .any(|path| self.config.exclude.contains(&path[0]));
            (state.planned, state.stays_wide) =
                (Some(position), excluded.then_some(Reason::Excluded));
            self.plan.made[position] = Some(id);
        }
        self.plan.made[position]
    }

    /// The plan's entry for a pool, if that is to start with the layout in it.
    pub fn planned_layout(&self, id: PoolId) -> Option<&plan::Pool> {
        let planned = &self.plan.pools[self.pools[usize::from(id)].planned?];
        (planned.is_compressed() && self.config.planned_layouts).then_some(planned)
    }

    /// Whether planned pools are compressed from their first object. A rewritten file may be given
    /// any input, so it does that only in static mode.
    pub fn skips_threshold(&self) -> bool {
        self.config.planned_layouts
            && (self.config.mode == Mode::Static || standalone::program().is_none())
    }

    pub fn starts_compressed(&self, id: PoolId) -> bool {
        self.skips_threshold() && self.planned_layout(id).is_some()
    }

    /// Static mode has no other source of layouts.
    pub fn lacks_plan(&self, id: PoolId) -> bool {
        self.config.mode == Mode::Static && self.planned_layout(id).is_none()
    }

    pub fn planned_fields(&mut self, id: PoolId) -> Option<Vec<Field>> {
        let mut fields = self.planned_layout(id)?.fields.clone();
        for field in &mut fields {
            if self.config.short_indices {
                shorten_index(field);
            }
            if let Encoding::Index { target, .. } = &mut field.encoding {
                match self.planned_pool(usize::from(*target)) {
                    Some(id) => *target = id,
                    None => field.encoding = Encoding::Window,
                }
            }
        }
        Some(fields)
    }

    /// Patches the planned accesses to a pool that has just been compressed.
    pub fn patch_planned(&mut self, id: PoolId) {
        let (position, stride) = (self.pools[usize::from(id)].planned, pool::get(id).stride());
        let fields = self
            .planned_layout(id)
            .map(|it| it.fields.clone())
            .unwrap_or_default();
        let mut addresses = Vec::new();
        for access in self
            .plan
            .accesses
            .iter()
            .filter(|access| Some(access.pool) == position)
        {
            let Some(address) = self.code.locate(&access.at) else {
                continue;
            };
            let instruction = self.code.instruction(address);
            let offsets = offsets_of(&instruction, access.offset, stride, &fields);
            if !offsets.is_empty() {
                let base = base_offset_of(&instruction, access.offset, &offsets);
                offsets
                    .into_iter()
                    .for_each(|offset| _ = self.code.learn(address, id, offset, base));
                self.code.retire_around(address);
                addresses.push(address);
            }
        }
        // Last first, because a short jump borrows the bytes after it.
        addresses.sort_unstable();
        addresses
            .into_iter()
            .rev()
            .for_each(|address| _ = self.code.patch(address));
    }

    /// This run, as a plan.
    pub fn profile(&mut self) -> Plan {
        _ = self.code.modules.refresh();
        let targets = |id: usize| {
            self.pools[id]
                .last_layout
                .into_iter()
                .flat_map(|layout| layout.fields())
                .filter_map(|field| match field.encoding {
                    Encoding::Index { target, .. } => Some(usize::from(target)),
                    _ => None,
                })
        };
        let wanted = |&id: &usize| {
            self.pools[id].compressions > 0 || self.pools[id].stays_wide == Some(Reason::Excluded)
        };
        let mut ids: Vec<usize> = (0..self.pools.len())
            .filter(wanted)
            .flat_map(|id| targets(id).chain([id]))
            .collect();
        ids.sort_unstable();
        ids.dedup();
        let position = |id: PoolId| ids.binary_search(&id.into()).ok();

        let mut modules = BTreeMap::new();
        let mut is_listed = |name: &str| {
            let digest = || {
                let path = std::ffi::CString::new(
                    self.code
                        .modules
                        .all
                        .iter()
                        .find(|module| module.name() == name)?
                        .path
                        .as_str(),
                )
                .ok()?;
                Some(plan::Module::of(
                    name,
                    crate::file::with_descriptor(|| Mapped::open(&path))?.bytes(),
                ))
            };
            modules
                .entry(name.to_owned())
                .or_insert_with(digest)
                .is_some()
        };
        self.code
            .modules
            .program()
            .inspect(|module| _ = is_listed(module.name()));
        let mut pools = Vec::new();
        for &id in &ids {
            let (state, pool) = (&self.pools[id], pool::get(id as PoolId));
            let planned = state
                .planned
                .map(|position| self.plan.pools[position].sites.clone());
            let mut sites = planned
                .unwrap_or_else(|| state.sites.iter().map(|site| vec![site.clone()]).collect());
            let is_taken = |path: &Vec<Site>| {
                pools.iter().any(|other: &plan::Pool| {
                    size_class(other.object_bytes) == size_class(state.size)
                        && other.sites.contains(path)
                })
            };
            sites.retain(|path| path.iter().all(|site| is_listed(&site.module)) && !is_taken(path));
            let mut fields = pool
                .generation()
                .map(|generation| generation.layout.fields().to_vec())
                .unwrap_or_default();
            for field in &mut fields {
                if let Encoding::Index { target, .. } = &mut field.encoding {
                    *target = position(*target).expect("targets are listed") as u16;
                }
            }
            let reason = pool
                .generation()
                .is_none()
                .then(|| self.why_wide(id as PoolId));
            let exclude = reason == Some(Reason::Excluded);
            pools.push(plan::Pool {
                sites,
                object_bytes: state.size,
                exclude,
                reason: reason.filter(|_| !exclude).map(|reason| reason.to_string()),
                fields,
            });
        }
        let mut accesses = Vec::new();
        for (&address, fact) in &self.code.facts {
            let Some(at) = self
                .code
                .modules
                .at(address)
                .map(|module| module.site(address))
                .filter(|at| is_listed(&at.module))
            else {
                continue;
            };
            for (id, offsets) in fact.accesses() {
                let inside = |&offset: &u16| Some(offset.min(pool::get(id).stride() as u16 - 1));
                accesses.extend(
                    position(id)
                        .into_iter()
                        .flat_map(|pool| offsets.iter().map(move |offset| (pool, inside(offset))))
                        .map(|(pool, offset)| Access {
                            at: at.clone(),
                            pool,
                            offset,
                        }),
                );
            }
        }
        accesses.sort_unstable();
        Plan::new(modules.into_values().flatten().collect(), pools, accesses)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_array_of_floats_is_looked_for_outside_the_pointers() {
        // subss xmm1, [rbp + rax]
        let bytes = [0xf3, 0x0f, 0x5c, 0x4c, 0x05, 0x00];
        let instruction = iced_x86::Decoder::new(64, &bytes, 0).decode();
        let fields = [Field::new(0, 8, Encoding::Window)];
        let offsets = offsets_of(&instruction, None, 16, &fields);
        assert_eq!(offsets[..2], [8, 12]);
        assert!(offsets.contains(&0) && offsets.contains(&4));
    }
}
