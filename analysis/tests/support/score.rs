//! How much of a program's node types a graph recovers.

use std::collections::BTreeSet;

use ptrpress_analysis::graph::{Extent, Field, Graph, Node};

use super::dwarf::NodeType;

#[derive(Default)]
pub struct Score {
    pub types: usize,
    /// The types whose size some heap node has.
    pub sized: usize,
    /// The types with a heap node that has their size and exactly their pointers.
    pub exact: usize,
    /// The types' pointer fields, those of the node that is nearest to each, and those that are both.
    /// An array counts once.
    pointers: usize,
    claimed: usize,
    found: usize,
}

/// The node, or one of its cells, if that has the type's size.
fn as_type(node: &Node, wanted: &NodeType) -> Option<Node> {
    let cells = node.cells().filter(|it| it.bytes == wanted.size);
    match (node.extent, wanted.tail) {
        (Extent::Fixed(size), None) if size == wanted.size => Some(node.with_size(size)),
        (Extent::Fixed(_), None) => cells.map(|it| node.cell(it)),
        (Extent::Growing { header, .. }, Some(tail)) => (header == tail).then(|| node.clone()),
        (Extent::Growing { header: 0, element }, None) => {
            (element == wanted.size).then(|| node.clone())
        }
        _ => None,
    }
}

impl Score {
    /// Adds one build, and returns a line for each type that its graph misses.
    pub fn add(&mut self, types: &BTreeSet<NodeType>, graph: &Graph) -> Vec<String> {
        // Types of one size in one structure share a node, which then has a site for each.
        let mut spare_sites = vec![0; graph.nodes.len()];
        for site in &graph.sites {
            spare_sites[site.node] += 1;
        }
        let mut misses = Vec::new();
        for wanted in types {
            let pointers = &wanted.pointers;
            let claims = |(id, node): (usize, &Node)| {
                let node = as_type(node, wanted).filter(|_| spare_sites[id] > 0)?;
                let offsets = super::edges(&node).into_iter().map(|it| it.0);
                Some((id, BTreeSet::from_iter(offsets)))
            };
            let sized = graph.nodes.iter().enumerate().filter_map(claims);
            let nearest = sized.min_by_key(|it| it.1.symmetric_difference(pointers).count());
            self.types += 1;
            self.pointers += wanted.pointer_fields.len();
            let NodeType { name, size, .. } = wanted;
            let Some((id, claimed)) = nearest else {
                misses.push(format!(
                    "{name} ({size} bytes, {} pointers) has no node",
                    wanted.pointer_fields.len()
                ));
                continue;
            };
            self.sized += 1;
            let (found, mut invents) = (&claimed & &wanted.pointer_fields, &claimed - pointers);
            let fields = &graph.nodes[id].fields;
            let is_later_element = |&offset: &u64| {
                let has = |it: &Field| {
                    it.stride.is_some_and(|step| {
                        it.offset + step <= offset && (offset - it.offset).is_multiple_of(step)
                    })
                };
                fields.iter().any(has)
            };
            invents.retain(|it| !is_later_element(it));
            self.claimed += found.len() + invents.len();
            self.found += found.len();
            if claimed == *pointers {
                spare_sites[id] -= 1;
                self.exact += 1;
            } else {
                let lacks = &wanted.pointer_fields - &claimed;
                let obstacle = graph.nodes[id].obstacle.map(|it| it.0);
                misses.push(format!(
                    "{name} ({size} bytes): node {id} lacks {lacks:?} and invents {invents:?}; {obstacle:?}"
                ));
            }
        }
        misses
    }

    pub fn recall(&self) -> usize {
        100 * self.found / self.pointers
    }

    /// Prints the figures, and returns the share of types that are exact.
    pub fn percent(&self, label: &str) -> usize {
        let percent = 100 * self.exact / self.types;
        println!(
            "{label}: {} of {} types exact ({percent}%), {} with the right size; of {} pointers, precision {}% and recall {}%",
            self.exact,
            self.types,
            self.sized,
            self.pointers,
            100 * self.found / self.claimed.max(1),
            self.recall()
        );
        percent
    }
}
