//! The call paths that tell a site's nodes apart.
//!
//! At run time an allocation knows its size and can read a few return addresses. Nodes of one size
//! that those cannot separate, because they are fed through recursion or part only far up the
//! stack, must be one node.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashSet;

use super::bottom_up::Built;
use super::solver::Id;
use super::summary::UNTRACEABLE;
use super::top_down::Reach;
use crate::plan::MAX_PATH;

/// A site that would need more paths than this for one size gets one node.
const MAX_PATHS: usize = 16;

pub struct Path {
    /// A position in [`Built::sites`].
    pub site: usize,
    pub addresses: Vec<u64>,
    pub object: Id,
}

#[derive(Default)]
pub struct Paths {
    pub allocations: Vec<Path>,
    pub inseparable: Vec<(Id, Id)>,
}

struct Tracer<'t> {
    built: &'t Built<'t>,
    reach: &'t Reach,
}

pub fn trace(built: &Built, reach: &Reach) -> Paths {
    let tracer = Tracer { built, reach };
    // Functions can share code, and with it a site.
    let mut sites: BTreeMap<u64, (usize, Vec<Id>)> = BTreeMap::new();
    for (position, site) in built.sites.iter().enumerate() {
        let known = sites.entry(site.returns_to).or_insert((position, vec![]));
        known.1.push(built.solver.find(site.object));
    }
    let mut paths = Paths::default();
    for (address, (site, objects)) in sites {
        let mut by_size: BTreeMap<Option<u64>, Vec<Id>> = BTreeMap::new();
        for object in tracer.finals(&objects) {
            by_size.entry(tracer.size(object)).or_default().push(object);
        }
        for (size, finals) in by_size {
            let mut found = Paths::default();
            tracer.split(site, vec![address], &objects, size, &mut found);
            if found.allocations.len() > MAX_PATHS {
                found.inseparable = finals.iter().skip(1).map(|&it| (finals[0], it)).collect();
            }
            paths.allocations.extend(found.allocations);
            paths.inseparable.extend(found.inseparable);
        }
    }
    paths
}

impl Tracer<'_> {
    fn size(&self, object: Id) -> Option<u64> {
        self.built.solver.node(object).size()?.fixed()
    }

    /// The objects, and their copies through the calls that `through` accepts.
    fn closure(&self, objects: &[Id], through: fn(Option<u64>) -> bool) -> FxHashSet<Id> {
        let (mut pending, mut seen) = (objects.to_vec(), FxHashSet::default());
        while let Some(object) = pending.pop() {
            if seen.insert(object) {
                let copies = self.reach.copies(object);
                pending.extend(copies.filter(|it| through(it.returns_to)).map(|it| it.copy));
            }
        }
        seen
    }

    fn finals(&self, objects: &[Id]) -> BTreeSet<Id> {
        let all = self.closure(objects, |_| true).into_iter();
        all.filter(|&object| self.reach.is_final(self.built, object))
            .collect()
    }

    /// Extends `addresses`, which leads to `objects`, until it leads to one node of this size.
    fn split(
        &self,
        site: usize,
        addresses: Vec<u64>,
        objects: &[Id],
        size: Option<u64>,
        paths: &mut Paths,
    ) {
        let mut finals = Vec::from_iter(self.finals(objects));
        finals.retain(|&it| self.size(it) == size);
        let Some((&object, others)) = finals.split_first() else {
            return;
        };
        if others.is_empty() {
            return paths.allocations.push(Path {
                site,
                addresses,
                object,
            });
        }
        // A tail call leaves no return address, so its caller's callers come next.
        let here = self.closure(objects, |returns_to| returns_to.is_none());
        let mut callers: BTreeMap<u64, Vec<Id>> = BTreeMap::new();
        for cloning in here.iter().flat_map(|&it| self.reach.copies(it)) {
            if let Some(returns_to) = cloning.returns_to {
                callers.entry(returns_to).or_default().push(cloning.copy);
            }
        }
        let ends_here = finals.iter().any(|it| here.contains(it));
        if ends_here
            || addresses.len() == MAX_PATH
            || callers.len() > MAX_PATHS
            || callers.contains_key(&UNTRACEABLE)
        {
            let pairs = others.iter().map(|&other| (object, other));
            return paths.inseparable.extend(pairs);
        }
        for (returns_to, copies) in callers {
            let longer = [&addresses[..], &[returns_to]].concat();
            self.split(site, longer, &copies, size, paths);
        }
    }
}
