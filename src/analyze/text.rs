//! The graph as text, in the manner of `pahole`.

use std::io::{self, Write};

use analysis::graph::{Allocation, Field, Kind, Node};
use analysis::layout::{Encoding, Layout};

use super::{Report, describe, kind_name, memory_name, runs};

/// How many of a node's sites and functions are named. JSON has them all.
const LISTED: usize = 8;

pub fn write(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let nodes = &report.graph.nodes;
    let mut sites = vec![Vec::new(); nodes.len()];
    for allocation in &report.graph.sites {
        sites[allocation.node].push(allocation);
    }
    let heap = || nodes.iter().enumerate().filter(|(_, node)| node.flags.heap);
    let compressible = heap().filter(|(_, node)| node.obstacle.is_none()).count();
    let module = report.module.escape_debug();
    writeln!(
        out,
        "{module}: {compressible} of {} heap nodes can be compressed",
        heap().count()
    )?;
    // What can be compressed comes first.
    for wanted in [true, false] {
        for (id, node) in heap().filter(|(_, node)| node.obstacle.is_none() == wanted) {
            writeln!(
                out,
                "\nnode {id}: {}, {}",
                describe(node.extent),
                node.flags
            )?;
            write_node(out, report, node, &sites[id])?;
        }
    }
    Ok(())
}

fn write_node(
    out: &mut impl Write,
    report: &Report,
    node: &Node,
    sites: &[&Allocation],
) -> io::Result<()> {
    for allocation in sites.iter().take(LISTED) {
        let path: Vec<String> = allocation
            .path
            .iter()
            .map(|&it| report.site(it).to_string())
            .collect();
        let function = report.function_name(allocation.function);
        let line = format!(
            "{} ({} in {function})",
            path.join(" from "),
            allocation.allocator
        );
        writeln!(out, "  site       {}", line.escape_debug())?;
    }
    if sites.len() > LISTED {
        writeln!(out, "             and {} more", sites.len() - LISTED)?;
    }
    let mut functions = report.functions(node);
    if functions.len() > LISTED {
        let more = format!("and {} more", functions.len() - LISTED);
        functions.splice(LISTED.., [more]);
    }
    if !functions.is_empty() {
        writeln!(out, "  functions  {}", functions.join(", ").escape_debug())?;
    }
    let layout = report.layout(node);
    write_fields(out, report, node, layout.as_ref())?;
    if let Some(layout) = layout {
        let object = node
            .size()
            .map_or("in the shortest object", |_| "an object");
        let (stride, record) = (layout.stride(), layout.record_bytes());
        writeln!(
            out,
            "  saves {} bytes {object}: {stride} wide, {record} compressed",
            stride - record
        )?;
    }
    if let Some((obstacle, at)) = node.obstacle {
        writeln!(out, "  stays wide ({obstacle}): {}", obstacle.explanation())?;
        let instruction = report.program.disassemble(at);
        writeln!(
            out,
            "    at {}: {instruction}",
            report.site(at).to_string().escape_debug()
        )?;
    }
    Ok(())
}

fn write_fields(
    out: &mut impl Write,
    report: &Report,
    node: &Node,
    layout: Option<&Layout>,
) -> io::Result<()> {
    if node.fields.is_empty() {
        return Ok(());
    }
    let mut row = |offset: &dyn std::fmt::Display,
                   size: &dyn std::fmt::Display,
                   holds: &str,
                   after: String| {
        writeln!(
            out,
            "{}",
            format!("  {offset:>6} {size:>5}  {holds:30} {after}").trim_end()
        )
    };
    row(
        &"offset",
        &"size",
        "holds",
        layout.map_or("", |_| "bytes  encoding").to_owned(),
    )?;
    let after = |offset: u64, size: u64| {
        let Some(layout) = layout else {
            return String::new();
        };
        let parts = layout.overlapping(offset as usize, size as usize);
        let bytes: usize = parts.iter().map(|part| part.bytes()).sum();
        match parts.first().map(|part| part.encoding) {
            Some(Encoding::Index { .. }) => format!("{bytes:>5}  index"),
            Some(encoding) => format!("{bytes:>5}  {encoding}"),
            None => String::new(),
        }
    };
    let mut end = 0;
    for run in runs(node).map(Some).chain([None]) {
        let start = run.map(|it| it.0.offset).or(node.size()).unwrap_or(end);
        if start > end && node.fields.iter().all(|it| it.stride.is_none()) {
            row(&end, &(start - end), "(hole)", after(end, start - end))?;
        }
        if let Some((field, count)) = run {
            let size = field.size * count;
            row(
                &field.offset,
                &size,
                &holds(report, field, count),
                after(field.offset, size),
            )?;
            end = field.offset + size;
        }
    }
    Ok(())
}

fn holds(report: &Report, field: &Field, count: u64) -> String {
    let kind = match field.kind {
        Kind::Pointer { node, .. } if !report.graph.nodes[node].flags.heap => {
            format!(
                "pointer to {} memory",
                memory_name(report.graph.nodes[node].flags)
            )
        }
        Kind::Pointer { node, .. } => format!("pointer to node {node}"),
        kind => kind_name(kind).to_owned(),
    };
    match field.stride {
        Some(stride) => format!("{kind}, every {stride}"),
        None if count > 1 => format!("{count} x {kind}"),
        None => kind,
    }
}
