//! Data Structure Analysis (Lattner and Adve) on the lifter's SSA.
//!
//! | Phase | Module | Result |
//! |---|---|---|
//! | local | [`local`] | each function's [`summary`]: its accesses, calls and pointer flow |
//! | link | [`unit`] | the summaries of all modules, and which functions the first can get to |
//! | sites | [`allocators`], [`makers`] | which functions hand on a block, and so which calls are sites |
//! | bottom-up | [`bottom_up`] | one graph, with each callee's part cloned into its callers |
//! | top-down | [`top_down`] | which of the final heap nodes each function's pointers stand for |
//! | shapes | [`credible`], [`shape`], [`paths`] | each node's fields, and the call paths that feed it |
//!
//! The result decides what is profitable, never what is safe. So where a binary does not say what
//! a value is, the analysis takes the likely reading instead of collapsing, and each of its tables
//! has a limit past which it gives up precision to stay near linear. It does no I/O.

mod allocators;
mod bottom_up;
mod credible;
mod imports;
mod local;
mod makers;
mod paths;
mod report;
mod shape;
mod size;
mod solver;
mod summary;
mod term;
mod top_down;
mod unit;
mod uses;
mod view;
mod word;

use lifter::Program;

use crate::graph::Graph;
use bottom_up::Built;
use top_down::{Need, Reach};
use unit::Unit;

pub use local::Summaries;
pub use unit::Part;

/// Each round of the bottom-up phase follows the indirect calls that the last one resolved.
const CALL_ROUNDS: usize = 8;
/// No more rounds are begun once this many nodes have been made, and there have been two.
const CALL_ROUND_NODES: usize = 1 << 19;
/// Merging nodes can show that more of them belong together.
const MERGE_ROUNDS: usize = 4;

/// How far a phase has come, in functions.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub phase: &'static str,
    pub done: usize,
    pub total: usize,
}

/// The graph of one file, without its libraries.
pub fn analyze(program: &Program, progress: &mut dyn FnMut(Progress)) -> Graph {
    let (phase, total) = ("local", program.functions().len());
    let summaries = Summaries::of(program, &mut |done| {
        progress(Progress { phase, done, total })
    });
    let image = program.image();
    analyze_together(vec![Part { image, summaries }], progress)
}

/// The graph of the first part, and of as much of its libraries as it uses. They come in the order in which they
/// are searched for symbols, and are at most [`crate::graph::MAX_MODULES`].
pub fn analyze_together(parts: Vec<Part>, progress: &mut dyn FnMut(Progress)) -> Graph {
    let mut unit = Unit::link(parts);
    let (mut rounds, mut nodes) = (0, 0);
    loop {
        let total = unit.is_live.iter().filter(|&&it| it).count();
        let mut progress = |phase, done| progress(Progress { phase, done, total });
        let wrappers = allocators::wrappers(&unit);
        let built = bottom_up::build(&unit, &wrappers, &mut |done| progress("bottom-up", done));
        progress("top-down", total);
        let targets =
            top_down::new_targets(&unit, &built, &Reach::of(&built, Need::Calls), &wrappers);
        rounds += 1;
        nodes += built.solver.len();
        if targets.is_empty() || rounds == CALL_ROUNDS || rounds > 1 && nodes > CALL_ROUND_NODES {
            return finish(built);
        }
        for (function, call, target) in targets {
            unit.add_target(function, call, target);
        }
    }
}

/// Merges the nodes that belong together, and reports the rest.
fn finish(mut built: Built) -> Graph {
    let mut rounds = 0;
    loop {
        let reach = Reach::of(&built, Need::Fields);
        rounds += 1;
        let mut merges = Vec::new();
        if rounds <= MERGE_ROUNDS {
            merges = shape::merges(&built.solver, &reach);
        }
        // Call paths are a reason to merge only once nothing else is.
        if merges.is_empty() {
            let paths = paths::trace(&built, &reach);
            if paths.inseparable.is_empty() {
                let reach = Reach::of(&built, Need::Operands);
                return report::graph(&built, &reach, paths.allocations);
            }
            merges = paths.inseparable;
        }
        built.solver.unify_all(merges);
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
