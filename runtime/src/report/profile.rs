//! A run, as a plan.

use std::collections::BTreeMap;
use std::ffi::CString;

use analysis::layout::Encoding;
use analysis::plan::{self, Access, Plan};
use analysis::reason::Reason;
use analysis::site::Site;
use emitter::PoolId;

use super::Run;
use crate::alloc::blocks::Request;
use crate::host::modules::Modules;
use crate::os::file;
use crate::plan::class_of;
use crate::program::Mapped;
use crate::store::{self, Handle};

pub fn plan(run: &Run) -> Plan {
    let (ids, modules) = (worth_planning(run), &run.jit.text.modules);
    let position = |id: PoolId| ids.binary_search(&id).ok();
    let mut digests = BTreeMap::new();
    let mut is_listed = |name: &str| {
        digests
            .entry(name.to_owned())
            .or_insert_with(|| digest(modules, name))
            .is_some()
    };
    modules
        .program()
        .inspect(|module| _ = is_listed(module.name()));
    let (mut pools, mut blocks) = (Vec::<plan::Pool>::new(), BTreeMap::new());
    for pool in ids.iter().copied().map(store::get) {
        let (entry, origin) = (run.plan.entry(pool.id), run.sites.origins.get(&pool.id));
        let size = entry
            .map(|it| it.object_bytes)
            .or(origin.and_then(|it| it.size))
            .unwrap_or(pool.object_bytes());
        let own_sites = || {
            origin
                .iter()
                .flat_map(|it| &it.sites)
                .map(|site| vec![site.clone()])
                .collect()
        };
        let mut sites: Vec<Vec<Site>> = entry.map_or_else(own_sites, |it| it.sites.clone());
        blocks.extend(blocks_of(run, pool).map(|it| (pools.len(), it)));
        let class = class_of(size, blocks.get(&pools.len()));
        let alike = (pools.iter().enumerate())
            .filter(|it| class_of(it.1.object_bytes, blocks.get(&it.0)) == class);
        let is_taken = |path: &Vec<Site>| alike.clone().any(|other| other.1.sites.contains(path));
        sites.retain(|path| path.iter().all(|site| is_listed(&site.module)) && !is_taken(path));
        let mut fields = pool
            .generation()
            .map(|it| run.store.without_hops(pool, it.layout.fields()))
            .unwrap_or_default();
        for field in &mut fields {
            match &mut field.encoding {
                Encoding::Index { target, .. } => {
                    *target = position(*target).expect("targets are listed") as u16;
                }
                // A plan is for larger inputs too, and a palette's values are this run's addresses.
                Encoding::Narrow { .. } => *field = field.without_triple(),
                Encoding::Palette { .. } => field.encoding = Encoding::Window,
                _ => {}
            }
        }
        let reason = pool
            .generation()
            .is_none()
            .then(|| run.policy.why_wide(pool.id));
        let exclude = reason == Some(Reason::Excluded);
        let reason = reason.filter(|_| !exclude).map(|reason| reason.to_string());
        pools.push(plan::Pool {
            sites,
            object_bytes: size,
            exclude,
            reason,
            fields,
        });
    }
    let mut accesses = Vec::new();
    for (&address, fact) in &run.jit.facts.all {
        let Some(at) = modules
            .at(address)
            .map(|it| it.site(address))
            .filter(|at| is_listed(&at.module))
        else {
            continue;
        };
        for (id, pool, offsets) in fact
            .accesses()
            .filter_map(|(id, it)| Some((id, position(id)?, it)))
        {
            let offsets = offsets
                .iter()
                .map(|&offset| Some(offset.min(store::get(id).stride() as u16 - 1)));
            accesses.extend(offsets.map(|offset| Access {
                at: at.clone(),
                pool,
                offset,
            }));
        }
    }
    accesses.sort_unstable();
    Plan {
        blocks,
        ..Plan::new(digests.into_values().flatten().collect(), pools, accesses)
    }
}

/// The size of a large block follows the input, so only that of small ones is worth keeping.
fn blocks_of(run: &Run, pool: Handle) -> Option<plan::Blocks> {
    let carving = run.sites.blocks.carvings.get(&pool.id);
    run.plan
        .blocks_of(pool.id)
        .or(carving.map(|it| plan::Blocks {
            header_bytes: it.header_bytes,
            bytes: Some(it.first_bytes)
                .filter(|&bytes| it.is_uniform && !Request::plain(bytes as usize).is_large()),
        }))
}

/// In order: the pools that have been compressed or excluded, and those that they have indices into.
fn worth_planning(run: &Run) -> Vec<PoolId> {
    let is_wanted = |pool: &Handle| {
        run.history.of(*pool).compressions > 0
            || run.policy.stays_wide(pool.id) == Some(Reason::Excluded)
    };
    let mut ids = Vec::new();
    for pool in store::all().filter(is_wanted) {
        let fields = (run.history.of(pool).last_layout).map_or(&[][..], |it| it.fields());
        ids.push(pool.id);
        ids.extend(
            run.store
                .without_hops(pool, fields)
                .iter()
                .filter_map(|it| it.target()),
        );
    }
    ids.sort_unstable();
    ids.dedup();
    ids
}

fn digest(modules: &Modules, name: &str) -> Option<plan::Module> {
    let path = CString::new(
        modules
            .all
            .iter()
            .find(|module| module.name() == name)?
            .path
            .as_str(),
    )
    .ok()?;
    Some(plan::Module::of(
        name,
        file::with_descriptor(|| Mapped::open(&path))?.bytes(),
    ))
}
