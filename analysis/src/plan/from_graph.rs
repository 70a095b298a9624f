//! Static plans: layouts from the DS Graph alone.
//!
//! The graph knows where the fields are and not what they will hold. Since a misfit only widens its
//! field, each field starts with the smallest encoding that its kind makes likely.

use lifter::Program;

use super::{Access, MAX_POOLS, Module, Plan, Pool};
use crate::dsa;
use crate::graph::{Graph, Kind, Node};
use crate::layout::{Encoding, Field, Layout, MAX_OBJECT_BYTES, Packing, stride_of};
use crate::site::Site;

impl Plan {
    /// Analyses a file and plans it. `name` is its module name, without a directory.
    pub fn for_file(name: &str, file: &[u8]) -> Result<Plan, lifter::Error> {
        let graph = dsa::analyze(&Program::parse(file)?, &mut |_| {});
        Ok(Plan::from_graph(Module::of(name, file), &graph))
    }

    /// Makes a pool of each heap node whose objects have a size that pools hold.
    pub fn from_graph(module: Module, graph: &Graph) -> Plan {
        let site = |address| Site {
            module: module.name.clone(),
            address,
        };
        let pooled = graph
            .nodes
            .iter()
            .enumerate()
            .filter_map(|(id, node)| Some((id, node, object_bytes(node)?)));
        let pooled: Vec<_> = pooled.take(MAX_POOLS).collect();
        let pool_of = |node| pooled.binary_search_by_key(&node, |it| it.0).ok();

        let mut accesses = Vec::new();
        let mut pools = Vec::new();
        for (pool, &(_, node, object_bytes)) in pooled.iter().enumerate() {
            let reason = node.obstacle.map(|(obstacle, _)| obstacle.to_string());
            let mut fields = Vec::new();
            if reason.is_none() {
                fields = static_fields(node, &pool_of);
                accesses.extend(node.accesses.iter().map(|access| Access {
                    at: site(access.at),
                    pool,
                    offset: access.offset.map(|offset| offset as u16),
                }));
            }
            pools.push(Pool {
                sites: Vec::new(),
                object_bytes,
                exclude: false,
                reason,
                fields,
            });
        }
        for allocation in &graph.sites {
            if let Some(pool) = pool_of(allocation.node) {
                pools[pool]
                    .sites
                    .push(allocation.path.iter().map(|&it| site(it)).collect());
            }
        }
        accesses.sort();
        Plan::new(vec![module], pools, accesses)
    }
}

/// The size of the node's objects, if pools hold objects of that size.
pub fn object_bytes(node: &Node) -> Option<usize> {
    node.size()
        .map(|bytes| bytes as usize)
        .filter(|bytes| (1..=MAX_OBJECT_BYTES).contains(bytes))
}

/// The layout of a node of a size that pools hold. An index's target is what `pool_of` makes of
/// the node that it points to.
pub fn static_layout(node: &Node, pool_of: &dyn Fn(usize) -> Option<usize>) -> Option<Layout> {
    let stride = stride_of(object_bytes(node)?);
    Layout::new(stride, &static_fields(node, pool_of), Packing::Tight).ok()
}

pub(crate) fn saves_enough(node: &Node) -> bool {
    static_layout(node, &|_| None).is_some_and(|layout| layout.is_worthwhile())
}

fn static_fields(node: &Node, pool_of: &dyn Fn(usize) -> Option<usize>) -> Vec<Field> {
    let mut fields = Vec::new();
    for field in &node.fields {
        let (mut offset, end) = (field.offset as usize, (field.offset + field.size) as usize);
        let encoding = match field.kind {
            _ if field.overlaid || field.size != 8 || !offset.is_multiple_of(8) => Encoding::Raw,
            Kind::Pointer { node, to_starts } => match pool_of(node).filter(|_| to_starts) {
                Some(pool) => Encoding::Index {
                    target: pool as u16,
                    bytes: 4,
                    outliers: false,
                },
                None => Encoding::Window,
            },
            Kind::Integer => Encoding::Narrow {
                bytes: 4,
                signed: true,
            },
            Kind::Float | Kind::Bytes => Encoding::Raw,
        };
        // A layout's fields are naturally aligned, so text and packed members are cut up.
        while offset < end {
            let size = 1 << (offset | 8).trailing_zeros().min((end - offset).ilog2());
            fields.push(Field::new(offset, size, encoding));
            offset += size;
        }
    }
    fields
}
