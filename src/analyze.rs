//! `ptrpress analyze`: prints a file's DS Graph, and saves the plan that follows from it.

mod dot;
mod json;
mod text;

use std::collections::BTreeSet;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use analysis::graph::{Allocation, Extent, Field, Flags, Graph, Kind, Node};
use analysis::layout::Layout;
use analysis::plan::{self, Module, Plan};
use analysis::site::Site;
use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};
use lifter::Program;

use crate::{atomic, binary};

/// A file with fewer functions is done before a progress bar could be read.
const QUIET_FUNCTIONS: usize = 1000;

#[derive(clap::Args)]
pub struct Args {
    /// An x86-64 executable or shared library
    file: PathBuf,
    /// How to print the graph
    #[arg(long, value_enum, ignore_case = true, default_value = "text")]
    format: Format,
    /// Also write a plan, for `run --plan`
    #[arg(long, value_name = "FILE")]
    save_plan: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Dot,
}

/// A graph, with what it takes to name the places in it.
struct Report<'r> {
    module: &'r str,
    program: &'r Program<'r>,
    graph: &'r Graph,
}

pub fn main(args: Args) -> anyhow::Result<()> {
    let bytes = binary::read(&args.file)?;
    let module = binary::module_name(&args.file)?;
    let file = args.file.display();
    let program = Program::parse(&bytes).with_context(|| format!("cannot analyze {file}"))?;
    let graph = analyze_with_progress(&program)?;
    if let Some(plan_path) = &args.save_plan {
        let path = args.file.canonicalize()?;
        let is_input = plan_path.canonicalize().is_ok_and(|it| it == path);
        anyhow::ensure!(!is_input, "the plan would overwrite {file}");
        let plan = Plan::from_graph(Module::of(&module, &bytes), &graph);
        atomic::write(plan_path, plan.to_json().as_bytes(), None)?;
    }
    let report = Report {
        module: &module,
        program: &program,
        graph: &graph,
    };
    let mut out = BufWriter::new(io::stdout().lock());
    match args.format {
        Format::Text => text::write(&mut out, &report),
        Format::Json => json::write(&mut out, &report),
        Format::Dot => dot::write(&mut out, &report),
    }?;
    Ok(out.flush()?)
}

/// The bar is drawn on standard error, and only if that is a terminal.
pub fn analyze_with_progress(program: &Program) -> anyhow::Result<Graph> {
    let bar = match program.functions().len() {
        ..QUIET_FUNCTIONS => ProgressBar::hidden(),
        functions => ProgressBar::new(functions as u64),
    };
    bar.set_style(ProgressStyle::with_template(
        "{msg:9} {wide_bar} {pos}/{len} functions",
    )?);
    let mut phase = "";
    let graph = analysis::dsa::analyze(program, &mut |progress| {
        if std::mem::replace(&mut phase, progress.phase) != progress.phase {
            bar.set_message(progress.phase);
        }
        bar.set_position(progress.done as u64);
    });
    bar.finish_and_clear();
    Ok(graph)
}

impl Report<'_> {
    fn site(&self, address: u64) -> String {
        let module = self.module.to_owned();
        Site { module, address }.to_string()
    }

    fn function_name(&self, entry: u64) -> String {
        (self.program.image().symbol(entry)).map_or_else(|| format!("{entry:#x}"), str::to_owned)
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

/// The node's fields, with each run of four or more like neighbours as one, and its length.
fn runs(node: &Node) -> impl Iterator<Item = (&Field, u64)> {
    let alike = |a: &Field, b: &Field| {
        let offset = a.offset + a.size;
        *b == Field { offset, ..*a }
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
