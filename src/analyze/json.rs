//! The graph as JSON, for scripts. docs/analysis.md describes the members.

use std::io::{self, Write};

use analysis::graph::{self, Extent, Obstacle};
use serde::Serialize;

use super::seen::Values;
use super::{Report, kind_name};

const VERSION: u32 = 1;

#[derive(Serialize)]
struct Document {
    version: u32,
    sites: Vec<Allocation>,
    nodes: Vec<Node>,
}

#[derive(Serialize)]
struct Allocation {
    site: String,
    callers: Vec<String>,
    allocator: &'static str,
    function: String,
    size: Option<u64>,
    node: usize,
}

#[derive(Serialize)]
struct Node {
    id: usize,
    size: Option<u64>,
    header_bytes: Option<u64>,
    element_bytes: Option<u64>,
    cell_bytes: Option<u64>,
    flags: String,
    collapsed: bool,
    compressible: bool,
    record_bytes: Option<usize>,
    reason: Option<Obstacle>,
    reason_at: Option<String>,
    objects: Option<u64>,
    functions: Vec<String>,
    fields: Vec<Field>,
}

#[derive(Serialize)]
struct Field {
    offset: u64,
    size: u64,
    stride: Option<u64>,
    kind: &'static str,
    points_to: Option<usize>,
    guessed: bool,
    seen: Option<Values>,
}

pub fn write(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let graph = report.graph;
    let sites = graph.sites.iter().map(|allocation| Allocation {
        site: report.site(allocation.path[0]),
        callers: report.path(&allocation.path[1..]),
        allocator: allocation.allocator,
        function: report.function_name(allocation.function),
        size: graph.nodes[allocation.node].size(),
        node: allocation.node,
    });
    let nodes = graph.nodes.iter().enumerate();
    let document = Document {
        version: VERSION,
        sites: sites.collect(),
        nodes: nodes.map(|(id, it)| node(report, id, it)).collect(),
    };
    serde_json::to_writer_pretty(&mut *out, &document)?;
    writeln!(out)
}

fn node(report: &Report, id: usize, node: &graph::Node) -> Node {
    let (header_bytes, element_bytes) = match node.extent {
        Extent::Growing { header, element } => (Some(header), Some(element)),
        _ => (None, None),
    };
    let cells = node.cells();
    let in_object = |field: &graph::Field| match cells {
        Some(cells) => Some(field.offset.checked_sub(cells.header_bytes)? % cells.bytes),
        None => Some(field.offset),
    };
    let fields = node.fields.iter().map(|field| Field {
        offset: field.offset,
        size: field.size,
        stride: field.stride,
        kind: kind_name(field.kind),
        points_to: field.points_to(),
        guessed: field.guessed,
        seen: in_object(field).and_then(|offset| report.seen.values(id, offset, field.size)),
    });
    let in_heap = node.obstacle.filter(|_| node.flags.heap);
    Node {
        id,
        size: node.size(),
        header_bytes,
        element_bytes,
        cell_bytes: cells.map(|it| it.bytes),
        flags: node.flags.to_string(),
        collapsed: node.is_collapsed(),
        compressible: node.obstacle.is_none(),
        record_bytes: report.layout(node).map(|layout| layout.record_bytes()),
        reason: node.obstacle.map(|it| it.0),
        reason_at: in_heap.map(|it| report.site(it.1)),
        objects: Some(report.seen.objects(id)).filter(|_| !report.seen.pools(id).is_empty()),
        functions: report.functions(node),
        fields: fields.collect(),
    }
}
