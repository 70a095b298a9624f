//! The graph for Graphviz: a table for each node, with a row and a port for each field: its
//! offset, its size and what it holds. An edge is dashed unless it leads only to objects' starts.

use std::io::{self, Write};

use analysis::graph::{Field, Kind, Node};
use maud::{Markup, html};

use super::{Report, describe, kind_name, memory_name, runs};
use crate::units;

const HEADER: &str = r##"digraph heap {
  nodesep=0.5; pack=24; packmode=array_t4;
  node [shape=plain, fontname=Helvetica, fontsize=11];
  edge [arrowsize=0.7, color="#444444"];
"##;
const COMPRESSIBLE: &str = "#cfe8cf";
const WIDE: &str = "#f6d9c4";
const OUTSIDE: &str = "#e4e4e4";

pub fn write(out: &mut impl Write, report: &Report) -> io::Result<()> {
    out.write_all(HEADER.as_bytes())?;
    for (id, (node, sites)) in report.graph.nodes.iter().zip(report.sites()).enumerate() {
        let site = sites.first().map(|it| label(&report.site(it.path[0])));
        let table = table(id, node, site, report.seen.objects(id)).into_string();
        writeln!(out, "  n{id} [label=<{table}>];")?;
        for (&Field { offset, kind, .. }, _) in runs(node, |_| ()) {
            if let Kind::Pointer { node, to_starts } = kind {
                let style = if to_starts { "solid" } else { "dashed" };
                let side = if node == id { "e" } else { "n" };
                let edge = format!("n{id}:f{offset}:e -> n{node}:head:{side}");
                writeln!(out, "  {edge} [style={style}];")?;
            }
        }
    }
    writeln!(out, "}}")
}

/// Graphviz reads backslash escapes even in HTML labels, and XML has no control characters.
fn label(text: &str) -> String {
    text.replace('\\', "\\\\")
        .replace(char::is_control, "\u{fffd}")
}

fn table(id: usize, node: &Node, site: Option<String>, objects: u64) -> Markup {
    let (colour, title) = match node.obstacle {
        _ if !node.flags.heap => (OUTSIDE, memory_name(node.flags)),
        Some(_) => (WIDE, describe(node.extent)),
        None => (COMPRESSIBLE, describe(node.extent)),
    };
    let obstacle = node.obstacle.filter(|_| node.flags.heap);
    html! {
        table border="0" cellborder="1" cellspacing="0" cellpadding="4" {
            tr { td port="head" colspan="3" bgcolor=(colour) { b { "node " (id) ": " (title) ", " (node.flags) } } }
            @if let Some(site) = site {
                tr { td colspan="3" bgcolor=(colour) { (site) } }
            }
            @if objects > 0 {
                tr { td colspan="3" bgcolor=(colour) { (units::count(objects)) " in the run" } }
            }
            @if let Some((obstacle, _)) = obstacle {
                tr { td colspan="3" bgcolor=(colour) { "stays wide: " (obstacle) } }
            }
            @for (field, count) in runs(node, |_| ()) {
                tr {
                    td align="right" { (field.offset) }
                    td align="right" { (field.size * count) }
                    td align="left" port={ "f" (field.offset) } {
                        @if count > 1 { (count) " x " }
                        (kind_name(field.kind))
                        @if let Some(stride) = field.stride { ", every " (stride) }
                    }
                }
            }
        }
    }
}
