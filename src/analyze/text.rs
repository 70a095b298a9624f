//! The graph as text, in the manner of `pahole`.

use std::fmt::Display;
use std::io::{self, Write};

use analysis::graph::{Allocation, Field, Node};
use analysis::layout::{Encoding, Layout};

use super::{Report, describe, kind_name, memory_name, runs};
use crate::units;

/// How many of a node's sites and functions are named. JSON has them all.
const LISTED: usize = 8;

pub fn write(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let (nodes, sites, order) = (&report.graph.nodes, report.sites(), report.order());
    let compressible = order.iter().filter(|&&id| nodes[id].obstacle.is_none());
    let share = format!("{} of {}", compressible.count(), order.len());
    let module = report.modules.all()[0].name.escape_debug();
    writeln!(out, "{module}: {share} heap nodes can be compressed")?;
    for pool in &report.seen.others {
        let (contents, sites) = (pool.contents(), pool.label());
        writeln!(
            out,
            "The run's {contents} from {} are in no node.",
            sites.escape_debug()
        )?;
    }
    for id in order {
        let node = &nodes[id];
        let extent = describe(node.extent);
        let cells = (node.cells()).map_or(String::new(), |it| format!(" in cells of {}", it.bytes));
        writeln!(out, "\nnode {id}: {extent}{cells}, {}", node.flags)?;
        write_node(out, report, id, &sites[id])?;
    }
    Ok(())
}

fn write_node(
    out: &mut impl Write,
    report: &Report,
    id: usize,
    sites: &[&Allocation],
) -> io::Result<()> {
    let node = &report.graph.nodes[id];
    for allocation in sites.iter().take(LISTED) {
        let path = report.path(&allocation.path).join(" from ");
        let function = report.function_name(allocation.function);
        let line = format!("{path} ({} in {function})", allocation.allocator);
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
    if let Some(pool) = report
        .seen
        .pools(id)
        .iter()
        .max_by_key(|it| it.wide_bytes())
    {
        let fate = match pool.fields.is_empty() {
            true => format!("never compressed: {}", pool.why_wide().escape_debug()),
            false => format!("in records of {} bytes", pool.record_bytes),
        };
        let (objects, bytes) = (
            units::count(report.seen.objects(id)),
            units::bytes(report.seen.wide_bytes(id)),
        );
        let which = if report.seen.pools(id).len() > 1 {
            "the largest pool "
        } else {
            ""
        };
        writeln!(
            out,
            "  seen       {objects} objects, {bytes}; {which}{fate}"
        )?;
    }
    let layout = report.layout(node);
    if !node.fields.is_empty() {
        let cell = node.cells().map(|cells| node.cell(cells));
        write_fields(
            out,
            report,
            id,
            cell.as_ref().unwrap_or(node),
            layout.as_ref(),
        )?;
    }
    if let Some(layout) = layout {
        let object = match (node.cells(), node.size()) {
            (Some(_), _) => "a cell",
            (_, Some(_)) => "an object",
            _ => "in the shortest object",
        };
        let (stride, record) = (layout.stride(), layout.record_bytes());
        let sizes = format!("{stride} wide, {record} compressed");
        writeln!(out, "  saves {} bytes {object}: {sizes}", stride - record)?;
    }
    if let Some((obstacle, at)) = node.obstacle {
        writeln!(out, "  stays wide ({obstacle}): {}", obstacle.explanation())?;
        let (site, instruction) = (report.site(at), report.disassemble(at));
        writeln!(out, "    at {}: {instruction}", site.escape_debug())?;
    }
    Ok(())
}

fn write_fields(
    out: &mut impl Write,
    report: &Report,
    id: usize,
    node: &Node,
    layout: Option<&Layout>,
) -> io::Result<()> {
    let mut row = |offset: &dyn Display, size: &dyn Display, holds: &str, after: &str| {
        let line = format!("  {offset:>6} {size:>5}  {holds:30} {after}");
        writeln!(out, "{}", line.trim_end())
    };
    let beside = |planned: &str, seen: &str| match layout {
        Some(_) => format!("{planned:22} {seen}"),
        None => seen.to_owned(),
    };
    let is_seen = report.seen.values(id, 0, 1).is_some();
    let heading = beside("bytes  encoding", if is_seen { "in the run" } else { "" });
    row(&"offset", &"size", "holds", &heading)?;
    let after = |offset: u64, size: u64| {
        let parts = layout.map_or(&[][..], |it| it.overlapping(offset as usize, size as usize));
        let bytes: usize = parts.iter().map(|part| part.bytes()).sum();
        let planned = match parts.first().map(|part| part.encoding) {
            Some(Encoding::Index { .. }) => format!("{bytes:>5}  index"),
            Some(encoding) => format!("{bytes:>5}  {encoding}"),
            None => String::new(),
        };
        let seen = report.seen.values(id, offset, size);
        beside(&planned, &seen.map_or(String::new(), |it| it.to_string()))
    };
    let mut end = 0;
    for run in runs(node, |it| report.seen.values(id, it.offset, it.size))
        .map(Some)
        .chain([None])
    {
        let start = run.map(|it| it.0.offset).or(node.size()).unwrap_or(end);
        if start > end && node.fields.iter().all(|it| it.stride.is_none()) {
            row(&end, &(start - end), "(hole)", &after(end, start - end))?;
        }
        if let Some((field, count)) = run {
            let (size, holds) = (field.size * count, holds(report, field, count));
            row(&field.offset, &size, &holds, &after(field.offset, size))?;
            end = field.offset + size;
        }
    }
    Ok(())
}

fn holds(report: &Report, field: &Field, count: u64) -> String {
    let kind = match field
        .points_to()
        .map(|it| (it, report.graph.nodes[it].flags))
    {
        Some(_) if field.guessed => "pointer, by a guess".to_owned(),
        Some((node, flags)) if flags.heap => format!("pointer to node {node}"),
        Some((_, flags)) => format!("pointer to {} memory", memory_name(flags)),
        None => kind_name(field.kind).to_owned(),
    };
    match field.stride {
        Some(stride) => format!("{kind}, every {stride}"),
        None if count > 1 => format!("{count} x {kind}"),
        None => kind,
    }
}
