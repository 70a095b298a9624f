//! The graph as C declarations, for gdb or a decompiler. Every member is at its offset, and says which that is.

use std::io::{self, Write};

use analysis::graph::{Cells, Extent, Field, Kind, Node};

use super::{Report, describe, runs};
use crate::units;

/// How many of a node's sites are named.
const LISTED: usize = 4;
/// In a larger object that has no cells, arrays are left as bytes.
const MAX_SPELLED_OUT: u64 = 4096;

/// A node as a header and the elements that follow it.
struct Parts {
    header: Node,
    /// With their number, unless that varies.
    elements: Option<(Node, Option<u64>)>,
}

impl Parts {
    fn of(node: &Node) -> Parts {
        let mut single = node.clone();
        single.fields.retain(|it| it.stride.is_none());
        let cells = node.cells().or(match node.extent {
            Extent::Growing {
                header,
                element: element @ 1..=MAX_SPELLED_OUT,
            } => Some(Cells {
                bytes: element,
                header_bytes: header,
            }),
            _ => None,
        });
        let count = |it: Cells| Some((node.size()? - it.header_bytes) / it.bytes);
        let cells = cells.filter(|&it| count(it) != Some(0));
        let used = single.fields.last().map_or(0, |it| it.offset + it.size);
        let header = match (cells, node.size()) {
            (Some(cells), _) => single.with_size(cells.header_bytes),
            (None, Some(bytes @ ..=MAX_SPELLED_OUT)) => node.with_size(bytes),
            (None, bytes) => single.with_size(bytes.unwrap_or(used)),
        };
        Parts {
            header,
            elements: cells.map(|it| (node.cell(it), count(it))),
        }
    }
}

/// Text is not, nor what is not on the heap.
fn is_declared(node: &Node) -> bool {
    let has_size = matches!(
        node.extent,
        Extent::Fixed(_)
            | Extent::Growing {
                element: ..=MAX_SPELLED_OUT,
                ..
            }
    );
    let is_member = |it: &Field| it.kind != Kind::Bytes && (has_size || it.stride.is_none());
    node.fields.iter().any(is_member)
}

pub fn write(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let name = comment(&report.modules.all()[0].name);
    writeln!(
        out,
        "/* The heap structures of {name}, as ptrpress recovers them. */\n"
    )?;
    writeln!(out, "#include <stdint.h>\n")?;
    let (nodes, sites) = (&report.graph.nodes, report.sites());
    let declared = Vec::from_iter(
        report
            .order()
            .into_iter()
            .filter(|&it| is_declared(&nodes[it])),
    );
    for id in &declared {
        writeln!(out, "struct node{id};")?;
    }
    for id in declared {
        writeln!(out, "\n/* {}", describe(nodes[id].extent))?;
        for allocation in sites[id].iter().take(LISTED) {
            writeln!(
                out,
                "   from {}",
                comment(&report.path(&allocation.path).join(" from "))
            )?;
        }
        if let objects @ 1.. = report.seen.objects(id) {
            writeln!(out, "   a run had {} of them", units::count(objects))?;
        }
        writeln!(out, " */")?;
        let (Parts { header, elements }, name) = (Parts::of(&nodes[id]), format!("node{id}"));
        // A run's layout is of the cells, where there are any.
        let of_cells = nodes[id].cells().is_some();
        let mut declare = |name: &str, part: &Node, is_seen: bool, last: &str| {
            structure(out, report, name, part, is_seen.then_some(id), last)
        };
        match elements {
            None => declare(&name, &header, true, "")?,
            Some((element, _)) if header.size() == Some(0) => {
                declare(&name, &element, of_cells, "")?
            }
            Some((element, count)) => {
                declare(&format!("{name}_element"), &element, of_cells, "")?;
                let count = count.map_or(String::new(), |it| it.to_string());
                let last = format!("    struct {name}_element elements[{count}];\n");
                declare(&name, &header, !of_cells, &last)?;
            }
        }
    }
    Ok(())
}

/// `seen` is the node whose values in a run are this part's.
fn structure(
    out: &mut impl Write,
    report: &Report,
    name: &str,
    part: &Node,
    seen: Option<usize>,
    last: &str,
) -> io::Result<()> {
    // Packed, so that no member moves and no padding is added, whatever the fields turn out to be.
    writeln!(out, "struct __attribute__((packed)) {name} {{")?;
    let mut end = 0;
    for run in runs(part, |it| {
        seen.and_then(|id| report.seen.values(id, it.offset, it.size))
    })
    .map(Some)
    .chain([None])
    {
        let start = run.map(|it| it.0.offset).or(part.size()).unwrap_or(end);
        if start > end {
            writeln!(out, "    uint8_t hole_{end}[{}];", start - end)?;
        }
        let Some((field, count)) = run else { break };
        let (element, count) = match (field.kind, field.size) {
            (Kind::Pointer { node, .. }, 8) if is_declared(&report.graph.nodes[node]) => {
                (format!("struct node{node} *"), count)
            }
            (Kind::Pointer { .. }, 8) => ("void *".into(), count),
            (Kind::Integer, size @ (1 | 2 | 4 | 8)) => (format!("int{}_t ", 8 * size), count),
            (Kind::Float, 4) => ("float ".into(), count),
            (Kind::Float, 8) => ("double ".into(), count),
            (_, size) => ("char ".into(), count * size),
        };
        end = start + run.map_or(0, |it| it.0.size * it.1);
        let length = if count > 1 {
            format!("[{count}]")
        } else {
            String::new()
        };
        let values = seen.and_then(|id| report.seen.values(id, start, end - start));
        let guess = field.guessed.then(|| "a guess".to_owned());
        let notes = Vec::from_iter(guess.into_iter().chain(values.map(|it| it.to_string())));
        let notes = if notes.is_empty() {
            String::new()
        } else {
            format!(" /* {} */", notes.join("; "))
        };
        writeln!(out, "    {element}at_{start}{length};{notes}")?;
    }
    writeln!(out, "{last}}};")
}

/// Text that neither ends a comment, nor seems to start one, nor has a trigraph.
fn comment(text: &str) -> String {
    (text.escape_debug().to_string())
        .replace('*', "\\x2a")
        .replace('?', "\\x3f")
}
