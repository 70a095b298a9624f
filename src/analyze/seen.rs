//! What a run saw of the graph's nodes, from the file of `run --stats`.

use std::collections::BTreeMap;
use std::fmt;

use analysis::graph::{Graph, Node};
use anyhow::ensure;
use serde::Serialize;

use crate::modules::Modules;
use crate::stats::{Pool, Stats};

/// By node, the pools that its sites fed with objects of its size.
#[derive(Default)]
pub struct Seen {
    pools: BTreeMap<usize, Vec<Pool>>,
    /// The large pools that are no node's.
    pub others: Vec<Pool>,
}

/// What some bytes of a node held while its pools were compressed, from the least demanding on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Held {
    Zero,
    /// One value in each pool.
    Constant,
    FewValues,
    Small,
    Pointers,
    Anything,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
pub struct Values {
    pub held: Held,
    /// What a record needed for them.
    pub bytes: u64,
}

impl Seen {
    pub fn new(stats: &Stats, modules: &Modules, graph: &Graph) -> anyhow::Result<Seen> {
        let mut nodes = BTreeMap::<String, Vec<usize>>::new();
        for allocation in &graph.sites {
            let site = modules.site(allocation.path[0]).to_string();
            nodes.entry(site).or_default().push(allocation.node);
        }
        let (mut seen, large) = (Seen::default(), stats.large_pools());
        for pool in &stats.pools {
            let mut own =
                Vec::from_iter(pool.sites.iter().filter_map(|it| nodes.get(it)).flatten());
            own.retain(|&&id| has_objects_of(&graph.nodes[id], pool));
            own.sort_unstable();
            own.dedup();
            for &&id in &own {
                seen.pools.entry(id).or_default().push(pool.clone());
            }
            if own.is_empty() && large.iter().any(|it| it.id == pool.id) {
                seen.others.push(pool.clone());
            }
        }
        let mut sites = stats.pools.iter().flat_map(|it| &it.sites);
        ensure!(
            seen.others.is_empty() || sites.any(|it| nodes.contains_key(it)),
            "none of its sites is in this program: it is of another one, or of another build"
        );
        Ok(seen)
    }

    pub fn pools(&self, node: usize) -> &[Pool] {
        self.pools.get(&node).map_or(&[], |it| it)
    }

    pub fn objects(&self, node: usize) -> u64 {
        (self.pools(node).iter()).fold(0, |sum, it| sum.saturating_add(it.peak_objects))
    }

    pub fn wide_bytes(&self, node: usize) -> u64 {
        (self.pools(node).iter()).fold(0, |sum, it| sum.saturating_add(it.wide_bytes()))
    }

    /// `None` if none of the node's pools was ever compressed.
    pub fn values(&self, node: usize, offset: u64, size: u64) -> Option<Values> {
        let in_pool = |pool: &Pool| {
            let parts = (pool.fields.iter()).filter(|it| {
                it.offset < offset + size && offset < it.offset.saturating_add(it.size)
            });
            let bytes = (parts.clone().map(|it| it.bytes.min(size)).sum::<u64>()).min(size);
            let held = parts.map(|part| match &*part.encoding {
                "constant" if part.value == Some(0) => Held::Zero,
                "constant" => Held::Constant,
                "palette" => Held::FewValues,
                "index" | "hop" | "window" => Held::Pointers,
                _ if bytes < size => Held::Small,
                _ => Held::Anything,
            });
            Some((held.max()?, bytes))
        };
        let all = self.pools(node).iter().filter_map(in_pool);
        let (held, bytes) = all.reduce(|a, b| (a.0.max(b.0), a.1.max(b.1)))?;
        Some(Values { held, bytes })
    }
}

fn has_objects_of(node: &Node, pool: &Pool) -> bool {
    match (pool.blocks, node.size()) {
        (Some(blocks), _) => node
            .cells()
            .is_some_and(|it| blocks.cell_bytes == Some(it.bytes as usize)),
        (None, Some(bytes)) => bytes.next_multiple_of(8) == pool.object_bytes,
        (None, None) => node.cells().is_none(),
    }
}

impl fmt::Display for Values {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (self.held, self.bytes) {
            (Held::Zero, _) => write!(out, "always zero"),
            (Held::Constant, _) => write!(out, "always one value"),
            (Held::FewValues, _) => write!(out, "a few values"),
            (Held::Small, 1) => write!(out, "fits in 1 byte"),
            (Held::Small, bytes) => write!(out, "fits in {bytes} bytes"),
            (Held::Pointers, _) => write!(out, "pointers"),
            (Held::Anything, _) => write!(out, "needs all its bytes"),
        }
    }
}
