//! Static plans: layouts from the DS Graph alone.
//!
//! The graph knows where the fields are and not what they will hold. Since a misfit only widens its
//! field, each field starts with the smallest encoding that its kind makes likely.

use std::collections::{BTreeMap, BTreeSet};

use lifter::Program;

use super::{Access, Blocks, MAX_POOLS, Module, Plan, Pool};
use crate::dsa;
use crate::graph::{self, Address, Extent, Graph, Kind, Node};
use crate::layout::{Encoding, Field, Layout, MAX_OBJECT_BYTES, Packing, stride_of, tile};

/// How many lengths of a node that ends in an array are planned.
const GROWING_POOLS: u64 = 4;

impl Plan {
    /// Analyses a file and plans it. `name` is its module name, without a directory.
    pub fn for_file(name: &str, file: &[u8]) -> Result<Plan, lifter::Error> {
        let graph = dsa::analyze(&Program::parse(file)?, &mut |_| {});
        Ok(Plan::from_graph(Module::of(name, file), &graph))
    }

    /// Makes a pool of each heap node for each of its `pool_sizes`.
    pub fn from_graph(module: Module, graph: &Graph) -> Plan {
        Plan::from_whole_graph(vec![module], graph)
    }

    /// The same for the graph of several `modules`, in its order.
    pub fn from_whole_graph(modules: Vec<Module>, graph: &Graph) -> Plan {
        let site = |address| Address::split(address).site(|it| &modules[it].name);
        let sizes = |(id, node)| pool_sizes(node).map(move |bytes| (id, bytes));
        let nodes = graph.nodes.iter().enumerate();
        let pooled: Vec<(usize, u64)> = nodes.flat_map(sizes).take(MAX_POOLS).collect();
        let pool_of = |id: usize| {
            pooled
                .binary_search(&(id, indexed_bytes(&graph.nodes[id])?))
                .ok()
        };
        let has_cells = |id: usize| graph.nodes[id].cells().is_some();

        let blocks = (pooled.iter().enumerate())
            .filter_map(|(pool, it)| Some((pool, blocks_of(&graph.nodes[it.0])?)));
        let blocks: BTreeMap<usize, Blocks> = blocks.collect();
        let mut accesses = Vec::new();
        let mut pools = Vec::new();
        for (pool, &(id, bytes)) in pooled.iter().enumerate() {
            let node = object_of(&graph.nodes[id], bytes);
            let reason = node.obstacle.map(|(obstacle, _)| obstacle.to_string());
            let mut fields = Vec::new();
            if reason.is_none() {
                fields = static_fields(&node, &pool_of, &has_cells);
                accesses.extend(node.accesses.iter().map(|access| Access {
                    at: site(access.at),
                    pool,
                    offset: access.offset.map(|offset| offset as u16),
                }));
            }
            let object_bytes = bytes as usize;
            pools.push(Pool {
                sites: Vec::new(),
                object_bytes,
                exclude: false,
                reason,
                fields,
            });
        }
        // Where a site has a node of exactly one size, that node gets the objects of that size.
        let mut allocations: Vec<_> = graph.sites.iter().collect();
        allocations.sort_by_key(|it| graph.nodes[it.node].size().is_none());
        let mut taken = BTreeSet::new();
        for allocation in allocations {
            for bytes in pool_sizes(&graph.nodes[allocation.node]) {
                if let Ok(pool) = pooled.binary_search(&(allocation.node, bytes))
                    && taken.insert((
                        &allocation.path,
                        blocks.get(&pool).map(|it| it.bytes).ok_or(bytes),
                    ))
                {
                    pools[pool]
                        .sites
                        .push(allocation.path.iter().map(|&it| site(it)).collect());
                }
            }
        }
        accesses.sort();
        Plan {
            blocks,
            ..Plan::new(modules, pools, accesses)
        }
    }
}

fn blocks_of(node: &Node) -> Option<Blocks> {
    node.cells().map(|cells| Blocks {
        header_bytes: cells.header_bytes as usize,
        bytes: node.size(),
    })
}

/// The size of what an index into the node stands for, if it has one pool.
pub fn indexed_bytes(node: &Node) -> Option<u64> {
    node.cells().map(|it| it.bytes).or(node.size())
}

/// An object of the node's pool for this size.
fn object_of(node: &Node, bytes: u64) -> Node {
    (node.cells()).map_or_else(|| node.with_size(bytes), |cells| node.cell(cells))
}

/// The object sizes that get a pool: that of the node's cells, its one size, or, for a header that ends in an array of
/// pointers, as in a skip list, the few shortest.
fn pool_sizes(node: &Node) -> impl Iterator<Item = u64> + use<> {
    let is_links = |it: &graph::Field| it.stride.is_some() && it.points_to().is_some();
    let has_links = || node.fields.iter().any(is_links);
    let (first, step, count) = match node.extent {
        _ if let Some(cells) = node.cells() => (cells.bytes, 0, 1),
        Extent::Fixed(bytes) => (bytes, 0, 1),
        Extent::Growing {
            header: header @ 1..,
            element,
        } if element.is_multiple_of(8) && has_links() => (header + element, element, GROWING_POOLS),
        _ => (0, 0, 0),
    };
    let sizes = (0..count).map(move |more| first + more * step);
    sizes.filter(|bytes| (1..=MAX_OBJECT_BYTES as u64).contains(bytes))
}

/// The layout of the node's smallest pool. An index's target is what `pool_of` makes of the node
/// that it points to.
pub fn static_layout(node: &Node, pool_of: &dyn Fn(usize) -> Option<usize>) -> Option<Layout> {
    layout_among(node, pool_of, &|_| false)
}

/// The same, where the nodes that `has_cells` picks are arrays.
pub fn layout_among(
    node: &Node,
    pool_of: &dyn Fn(usize) -> Option<usize>,
    has_cells: &dyn Fn(usize) -> bool,
) -> Option<Layout> {
    let bytes = pool_sizes(node).next()? as usize;
    let fields = static_fields(&object_of(node, bytes as u64), pool_of, has_cells);
    let stride = node.cells().map_or(stride_of(bytes), |_| bytes);
    Layout::new(stride, &fields, Packing::Tight).ok()
}

/// The graph cannot tell where in an array a pointer leads, and most lead to the start of a cell.
fn static_fields(
    node: &Node,
    pool_of: &dyn Fn(usize) -> Option<usize>,
    has_cells: &dyn Fn(usize) -> bool,
) -> Vec<Field> {
    let mut fields = Vec::new();
    for field in node.fields.iter().filter(|it| it.written || !it.guessed) {
        let (offset, end) = (field.offset as usize, (field.offset + field.size) as usize);
        let encoding = match field.kind {
            _ if field.overlaid || field.size != 8 || !offset.is_multiple_of(8) => Encoding::Raw,
            Kind::Pointer { node, to_starts } if !field.guessed => {
                match pool_of(node).filter(|_| to_starts || has_cells(node)) {
                    Some(pool) => Encoding::Index {
                        target: pool as u16,
                        bytes: 4,
                        outliers: false,
                    },
                    None => Encoding::Window,
                }
            }
            // A wrong guess would spend the pool's windows on numbers.
            Kind::Integer | Kind::Pointer { .. } => Encoding::Narrow {
                bytes: 4,
                signed: true,
            },
            Kind::Float | Kind::Bytes => Encoding::Raw,
        };
        // A layout's fields are naturally aligned, so text and packed members are cut up.
        fields.extend(tile(offset..end, encoding));
    }
    fields
}
