//! The graph of pools: a column of boxes, with an arrow from each group of index fields to the
//! pool that they point into. Every arrow has a lane of its own, the shorter ones further in.

use std::collections::BTreeMap;

use maud::{Markup, html};

use crate::stats::{Field, Pool};
use crate::units::printable;

const WIDTH: usize = 960;
const BOX_WIDTH: usize = 480;
const LINE: usize = 24;
const GAP: usize = 14;
const MOST_CHARACTERS: usize = 60;

struct Node<'a> {
    pool: &'a Pool,
    top: usize,
    /// For each target pool, the offsets of the fields that point into it.
    ports: BTreeMap<u32, Vec<String>>,
}

impl Node<'_> {
    /// The middle of the heading, which is line 0, or of a port.
    fn line(&self, line: usize) -> usize {
        self.top + line * LINE + LINE / 2
    }

    fn height(&self) -> usize {
        (1 + self.ports.len()) * LINE
    }
}

pub fn pools(pools: &[&Pool]) -> Markup {
    let mut nodes = Vec::new();
    let mut height = 1;
    for pool in pools {
        let (top, mut ports) = (height, BTreeMap::<_, Vec<_>>::new());
        for Field { offset, target, .. } in &pool.fields {
            if let Some(target) = *target {
                ports.entry(target).or_default().push(format!("+{offset}"));
            }
        }
        let node = Node { pool, top, ports };
        height += node.height() + GAP;
        nodes.push(node);
    }
    let mut edges = Vec::new();
    for node in &nodes {
        for (port, &target) in node.ports.keys().enumerate() {
            let target = nodes.iter().find(|node| node.pool.id == target);
            edges.extend(target.map(|target| (node.line(port + 1), target.line(0))));
        }
    }
    edges.sort_by_key(|&(from, to)| from.abs_diff(to));
    let lane_width = ((WIDTH - BOX_WIDTH - 40) / edges.len().max(1)).clamp(1, 22);

    html! {
        p.note { "An arrow leads from index fields to the pool that they point into." }
        svg.graph viewBox=(format!("-1 0 {WIDTH} {height}")) role="img" aria-label="Graph of pools" {
            @for node in &nodes { (boxed(node)) }
            @for (lane, (from, to)) in edges.into_iter().enumerate() {
                @let turn = BOX_WIDTH + 30 + lane * lane_width;
                @let bend = if from < to { 8 } else { -8 };
                path.edge d=(format!(
                    "M{BOX_WIDTH} {from}H{turn}q8 0 8 {bend}V{}q0 {bend} -8 {bend}H{}", to as i64 - bend, BOX_WIDTH + 8
                )) {}
                path.arrow d=(format!("M{BOX_WIDTH} {to}l10 -5v10z")) {}
            }
        }
    }
}

fn boxed(node: &Node) -> Markup {
    let pool = node.pool;
    let class = if pool.is_compressed() {
        "compressed"
    } else {
        "native"
    };
    html! {
        g.(class) {
            rect.outline x="0" y=(node.top) width=(BOX_WIDTH) height=(node.height()) {}
            rect.heading x="0" y=(node.top) width=(BOX_WIDTH) height=(LINE) {}
            text x="8" y=(node.line(0) + 4) {
                (shortened(&format!("pool {}, {}, {}: {}", pool.id, pool.object_size(), pool.state, pool.label())))
            }
            @for (port, (target, offsets)) in node.ports.iter().enumerate() {
                text x=(BOX_WIDTH - 8) y=(node.line(port + 1) + 4) text-anchor="end" {
                    (shortened(&format!("into pool {target}: {}", offsets.join(" "))))
                }
            }
        }
    }
}

fn shortened(text: &str) -> String {
    let text = printable(text);
    match text.char_indices().nth(MOST_CHARACTERS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}
