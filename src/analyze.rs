//! `ptrpress analyze`: prints a file's DS Graph, and saves the plan that follows from it.

mod c;
mod dot;
mod json;
mod seen;
mod text;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use analysis::graph::{Address, Allocation, Extent, Field, Flags, Graph, Kind, Node};
use analysis::layout::Layout;
use analysis::plan;
use anyhow::Context;
use lifter::Image;

use crate::atomic;
use crate::modules::{Module, Modules};
use crate::stats::Stats;
use seen::Seen;

#[derive(clap::Args)]
pub struct Args {
    /// An x86-64 executable or shared library
    file: PathBuf,
    /// How to print the graph
    #[arg(long, value_enum, ignore_case = true, default_value = "text")]
    format: Format,
    /// Print the structures as C declarations, like `--format c`
    #[arg(long, conflicts_with = "format")]
    c: bool,
    /// Add what a run saw, from the file of `run --stats`
    #[arg(long, value_name = "FILE")]
    stats: Option<PathBuf>,
    /// Analyse only the file itself, and not the libraries that it would load
    #[arg(long)]
    no_libraries: bool,
    /// Also write a plan, for `run --plan`
    #[arg(long, value_name = "FILE")]
    save_plan: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Dot,
    C,
}

/// A graph, with what it takes to name the places in it.
struct Report<'r> {
    modules: &'r Modules,
    images: Vec<Image<'r>>,
    graph: &'r Graph,
    seen: Seen,
}

pub fn main(args: Args) -> anyhow::Result<()> {
    let cannot = || format!("cannot analyze {}", args.file.display());
    let open = match args.no_libraries {
        true => Modules::alone,
        false => Modules::with_libraries,
    };
    let in_stats = || {
        format!(
            "cannot use the stats {}",
            args.stats.clone().unwrap_or_default().display()
        )
    };
    let stats = (args.stats.as_deref().map(Stats::read).transpose()).with_context(in_stats)?;
    let mut modules = open(&args.file).with_context(cannot)?;
    let graph = modules.graph().with_context(cannot)?;
    let seen = stats.map(|it| Seen::new(&it, &modules, &graph)).transpose();
    let seen = seen.with_context(in_stats)?.unwrap_or_default();
    if let Some(path) = &args.save_plan {
        let target = path.canonicalize().ok();
        let mut inputs = modules.all().iter().map(|it| &it.path).chain(&args.stats);
        if let Some(input) = inputs.find(|it| target.is_some() && it.canonicalize().ok() == target)
        {
            anyhow::bail!("the plan would overwrite {}", input.display());
        }
        atomic::write(path, modules.plan(&graph).to_json().as_bytes(), None)?;
    }
    let report = Report {
        modules: &modules,
        images: (modules.all().iter().map(Module::image)).collect::<Result<_, _>>()?,
        graph: &graph,
        seen,
    };
    let mut out = BufWriter::new(io::stdout().lock());
    match if args.c { Format::C } else { args.format } {
        Format::C => c::write(&mut out, &report),
        Format::Text => text::write(&mut out, &report),
        Format::Json => json::write(&mut out, &report),
        Format::Dot => dot::write(&mut out, &report),
    }?;
    Ok(out.flush()?)
}

impl Report<'_> {
    fn site(&self, address: u64) -> String {
        self.modules.site(address).to_string()
    }

    /// Its symbol, or else its address, with its module unless that is the analysed file.
    fn function_name(&self, entry: u64) -> String {
        let Address { module, file } = Address::split(entry);
        match self.images[module].symbol(file) {
            Some(symbol) => symbol.to_owned(),
            None if module == 0 => format!("{file:#x}"),
            None => self.site(entry),
        }
    }

    fn disassemble(&self, address: u64) -> String {
        let Address { module, file } = Address::split(address);
        lifter::disassemble(&self.images[module], file)
    }

    /// The heap nodes: those that a run had most of, then those that can be compressed, then the rest.
    fn order(&self) -> Vec<usize> {
        let nodes = &self.graph.nodes;
        let mut order = Vec::from_iter((0..nodes.len()).filter(|&id| nodes[id].flags.heap));
        order.sort_by_key(|&id| {
            (
                Reverse(self.seen.wide_bytes(id)),
                nodes[id].obstacle.is_some(),
            )
        });
        order
    }

    /// The sites of each node.
    fn sites(&self) -> Vec<Vec<&Allocation>> {
        let mut sites = vec![Vec::new(); self.graph.nodes.len()];
        for allocation in &self.graph.sites {
            sites[allocation.node].push(allocation);
        }
        sites
    }

    fn path(&self, addresses: &[u64]) -> Vec<String> {
        addresses.iter().map(|&it| self.site(it)).collect()
    }

    /// The functions that touch the node, in address order.
    fn functions(&self, node: &Node) -> Vec<String> {
        let entries: BTreeSet<u64> = node.accesses.iter().map(|it| it.function).collect();
        entries.iter().map(|&it| self.function_name(it)).collect()
    }

    /// The static layout of a compressible node, whose index targets are node numbers.
    fn layout(&self, node: &Node) -> Option<Layout> {
        let pooled = |target: usize| plan::indexed_bytes(&self.graph.nodes[target]).map(|_| target);
        let has_cells = |target: usize| self.graph.nodes[target].cells().is_some();
        node.obstacle
            .is_none()
            .then(|| plan::layout_among(node, &pooled, &has_cells))?
    }
}

fn describe(extent: Extent) -> String {
    match extent {
        Extent::Fixed(bytes) => format!("{bytes} bytes"),
        Extent::Growing { header: 0, element } => format!("{element}n bytes"),
        Extent::Growing { header, element } => format!("{header} + {element}n bytes"),
        Extent::Unknown => "size unknown".to_owned(),
    }
}

/// The node's fields, with each run of four or more like neighbours as one, and its length. They must also
/// be alike in what was `seen` of them.
fn runs<T: PartialEq>(
    node: &Node,
    seen: impl Fn(&Field) -> T,
) -> impl Iterator<Item = (&Field, u64)> {
    let alike = move |a: &Field, b: &Field| {
        let offset = a.offset + a.size;
        *b == Field { offset, ..*a } && seen(a) == seen(b)
    };
    node.fields.chunk_by(alike).flat_map(|run| {
        let count = if run.len() < 4 { 1 } else { run.len() };
        run.iter()
            .step_by(count)
            .map(move |field| (field, count as u64))
    })
}

fn kind_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Pointer { .. } => "pointer",
        Kind::Integer => "integer",
        Kind::Float => "float",
        Kind::Bytes => "bytes",
    }
}

/// Where a node that is not on the heap is.
fn memory_name(flags: Flags) -> String {
    let names = [
        (flags.stack, "stack"),
        (flags.global, "global"),
        (flags.unknown, "unknown"),
    ];
    let names: Vec<&str> = names.iter().filter(|it| it.0).map(|it| it.1).collect();
    names.join(" or ")
}
